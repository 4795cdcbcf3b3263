#include "bench/checks.h"

#include <cmath>

#include "base/error.h"

namespace katydid::bench {

std::vector<float> read_row(const Download& download, const Tensor& tensor, int32_t row) {
  std::vector<std::byte> bytes(tensor.columns * size_of(tensor.type));
  download(bytes.data(), tensor.as<std::byte>() + row * bytes.size(), bytes.size());
  std::vector<float> values(tensor.columns);
  float scale = 1;
  for (int32_t column = 0; column < tensor.columns; ++column) {
    if (tensor.type == DType::kFloat8 && column % kScaleBlock == 0) {
      download(&scale, tensor.scales() + int64_t{column / kScaleBlock} * tensor.scale_stride() + row,
               sizeof scale);
    }
    values[column] = load_element(bytes.data(), tensor.type, column) * scale;
  }
  return values;
}

void require_close(std::span<const float> actual, std::span<const float> expected, double tolerance,
                   const std::string& name) {
  double error = 0;
  double norm = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    error += std::pow(actual[index] - expected[index], 2);
    norm += std::pow(expected[index], 2);
  }
  const double relative = std::sqrt(error / norm);
  if (!(relative <= tolerance)) {
    fail("{} is wrong: its error against the reference is {:.4f}, and {:.4f} is allowed", name, relative,
         tolerance);
  }
}

}  // namespace katydid::bench
