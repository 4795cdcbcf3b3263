#include "tests/support/safetensors_writer.h"

#include <fstream>

#include "base/error.h"

namespace katydid::testing {

std::string safetensors_bytes(std::string_view header, std::string_view data) {
  std::string bytes;
  for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(header.size() >> shift);
  return bytes.append(header).append(data);
}

SafetensorsWriter& SafetensorsWriter::add(std::string_view name, DType type,
                                          const std::vector<int64_t>& shape,
                                          const std::vector<float>& values) {
  std::string data(values.size() * size_of(type), '\0');
  int64_t index = 0;
  for (const float value : values) store_element(data.data(), type, index++, value);
  if (type == DType::kFloat8) return add_raw(name, "F8_E4M3", shape, data);
  if (type == DType::kFloat32) return add_raw(name, "F32", shape, data);
  return add_raw(name, type == DType::kFloat16 ? "F16" : "BF16", shape, data);
}

SafetensorsWriter& SafetensorsWriter::add_raw(std::string_view name, std::string_view dtype,
                                              const std::vector<int64_t>& shape, std::string_view data) {
  std::string extents;
  for (const int64_t extent : shape) extents += formatted("{}{}", extents.empty() ? "" : ",", extent);
  entries_ += formatted(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, dtype, extents,
                        data_.size(), data_.size() + data.size());
  data_ += data;
  return *this;
}

std::string SafetensorsWriter::bytes() const {
  return safetensors_bytes(R"({"__metadata__":{"format":"pt"})" + entries_ + "}", data_);
}

void SafetensorsWriter::write(const std::filesystem::path& file) const {
  if (!(std::ofstream(file, std::ios::binary) << bytes())) fail("cannot write {}", file.string());
}

}  // namespace katydid::testing
