#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"

namespace katydid::testing {

// A safetensors file made of exactly this header and this data, right or wrong.
std::string safetensors_bytes(std::string_view header, std::string_view data);

class SafetensorsWriter {
 public:
  // Rounds `values` to `type`.
  SafetensorsWriter& add(std::string_view name, DType type, const std::vector<int64_t>& shape,
                         const std::vector<float>& values);
  SafetensorsWriter& add_raw(std::string_view name, std::string_view dtype, const std::vector<int64_t>& shape,
                             std::string_view data);

  std::string bytes() const;
  void write(const std::filesystem::path& file) const;

 private:
  std::string entries_;
  std::string data_;
};

}  // namespace katydid::testing
