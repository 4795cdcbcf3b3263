#include "models/cache_scales.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace katydid {
namespace {

// Where each head has a scale, the largest keeps all of them in range.
float largest_scale(const StoredTensor& tensor) {
  const DType type = tensor.float_type();
  if (tensor.bytes == 0) fail("{}: {} holds no scale", tensor.file, tensor.name);
  float largest = 0;
  for (int64_t index = 0; index * size_of(type) < tensor.bytes; ++index) {
    const float scale = load_element(tensor.data, type, index);
    if (scale <= 0 || !std::isnormal(scale) || !std::isnormal(1 / scale)) {
      fail("{}: {} holds a scale of {}", tensor.file, tensor.name, scale);
    }
    largest = std::max(largest, scale);
  }
  return largest;
}

// `letter` is k or v.
float read_scale(const std::string& prefix, char letter, const FindTensor& find) {
  // Such a scale was calibrated on what is left once the bias is taken off, which this cache does not do.
  if (find(formatted("{0}{1}_proj.{1}_bias", prefix, letter)) != nullptr) return 1;
  for (const std::string& name : {
           formatted("{0}_proj.{0}_scale", letter),   // ModelOpt
           formatted("{}_scale", letter),             // compressed-tensors
           formatted("attn.{}_scale", letter),        // as vLLM names it
           std::string("kv_scale"),                   // AutoFP8
           formatted("{}_proj.output_scale", letter)  // early releases of those two
       }) {
    if (const StoredTensor* tensor = find(prefix + name)) return largest_scale(*tensor);
  }
  return 1;
}

}  // namespace

CacheScales read_cache_scales(const std::string& prefix, const FindTensor& find) {
  return {read_scale(prefix, 'k', find), read_scale(prefix, 'v', find)};
}

}  // namespace katydid
