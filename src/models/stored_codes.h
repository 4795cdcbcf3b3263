#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"
#include "ops/weight.h"

namespace katydid {

// The form that a scheme's weights take in a backend. MXFP8 has none, for it is widened to BF16.
CodeForm code_form_of(const CodeScheme& scheme, int32_t columns);

// Owns what unpacked matrices point to.
struct UnpackedCodes {
  std::deque<std::vector<uint8_t>> bytes;
  std::deque<std::vector<float>> scales;
};

// The tensors in which a quantiser has packed one linear module's weight.
class StoredCodes {
 public:
  // Gives the module's tensor of a name such as "scales", or null.
  using Finder = std::function<const StoredTensor*(std::string_view)>;

  // Nothing if the module is not stored so. Fails if it is, but a tensor is missing or has the wrong type or
  // shape, or if its columns have been reordered.
  static std::optional<StoredCodes> find(const CodeScheme& scheme, const Finder& finder, int32_t rows,
                                         int32_t columns);

  const StoredTensor& tensor() const { return *codes_; }
  CodeForm form() const { return code_form_of(scheme_, columns_); }

  // With the values that the maker's own code gives. Fails if a scale is not finite.
  HostMatrix unpack(UnpackedCodes& owner) const;
  void release() const;

 private:
  StoredCodes(const CodeScheme& scheme, const StoredTensor& codes, int32_t rows, int32_t columns);

  int32_t group() const { return scheme_.group > 0 ? scheme_.group : columns_; }
  int32_t groups() const { return divide_up(columns_, group()); }
  int32_t words_for(int32_t codes) const { return divide_up(codes, 32 / scheme_.bits); }
  // GPTQ and AWQ store everything as [inputs, outputs].
  bool transposed() const;

  void find_others(const Finder& finder);
  void check_order(const StoredTensor* group_indices) const;
  std::vector<float> read_scales() const;
  std::vector<uint8_t> read_zero_points() const;

  CodeScheme scheme_;
  int32_t rows_;
  int32_t columns_;
  const StoredTensor* codes_;
  const StoredTensor* scales_ = nullptr;
  const StoredTensor* zero_points_ = nullptr;
  const StoredTensor* global_scale_ = nullptr;  // of NVFP4
};

}  // namespace katydid
