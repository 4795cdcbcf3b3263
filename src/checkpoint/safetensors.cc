#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/mapped_file.h"
#include "checkpoint/weight_files.h"

namespace katydid {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

// Empty for a type that is newer than this list.
std::optional<uint64_t> element_bits(std::string_view dtype) {
  constexpr std::array<std::pair<std::string_view, uint64_t>, 17> kBitsByPrefix = {{{"BF16", 16},
                                                                                    {"F16", 16},
                                                                                    {"F32", 32},
                                                                                    {"F64", 64},
                                                                                    {"C64", 64},
                                                                                    {"F8_", 8},
                                                                                    {"F6_", 6},
                                                                                    {"F4", 4},
                                                                                    {"BOOL", 8},
                                                                                    {"I8", 8},
                                                                                    {"U8", 8},
                                                                                    {"I16", 16},
                                                                                    {"U16", 16},
                                                                                    {"I32", 32},
                                                                                    {"U32", 32},
                                                                                    {"I64", 64},
                                                                                    {"U64", 64}}};
  for (const auto& [prefix, bits] : kBitsByPrefix) {
    if (dtype.starts_with(prefix)) return bits;
  }
  return std::nullopt;
}

// A file's header and the data after it.
std::pair<std::string_view, std::string_view> split_file(std::string_view bytes, const std::string& file) {
  if (bytes.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder", file);
  }
  uint64_t length = 0;
  if (bytes.size() <= sizeof length) fail("{} is cut off: it has only {} bytes", file, bytes.size());
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes.remove_prefix(sizeof length);
  if (length > kMaxHeaderBytes || length == 0) fail("{} is not a safetensors file", file);
  if (length > bytes.size()) fail("{} is cut off inside its header", file);
  return {bytes.substr(0, length), bytes.substr(length)};
}

std::vector<int64_t> counts_of(const Json& entry, const char* key, const StoredTensor& tensor) {
  const auto list = entry.find(key);
  const auto is_count = [](const Json& value) {
    return value.is_number_unsigned() && value.get<int64_t>() >= 0;
  };
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_count)) {
    fail("{}: {} of tensor {} must be a list of integers from 0 up", tensor.file, key, tensor.name);
  }
  return list->get<std::vector<int64_t>>();
}

void check_size(const StoredTensor& tensor) {
  const std::optional<uint64_t> element = element_bits(tensor.dtype);
  if (!element) return;
  uint64_t bits = *element;
  bool overflowed = false;
  for (const int64_t extent : tensor.shape) overflowed |= __builtin_mul_overflow(bits, extent, &bits);
  if (overflowed || bits % 8 != 0 || bits / 8 != tensor.bytes) {
    fail("{}: tensor {} has {} bytes, which does not fit {} {}", tensor.file, tensor.name, tensor.bytes,
         tensor.dtype, shape_text(tensor.shape));
  }
}

StoredTensor parse_entry(const std::string& name, const Json& entry, std::string_view data,
                         const std::string& file) {
  StoredTensor tensor{.name = name, .file = file};
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) fail("{}: tensor {} has no dtype", file, name);
  tensor.dtype = dtype->get<std::string>();
  tensor.shape = counts_of(entry, "shape", tensor);
  const std::vector<int64_t> offsets = counts_of(entry, "data_offsets", tensor);
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    fail("{}: data_offsets of tensor {} must be a start and an end, not {}", file, name, shape_text(offsets));
  }
  tensor.bytes = static_cast<size_t>(offsets[1] - offsets[0]);
  check_size(tensor);
  if (std::cmp_greater(offsets[1], data.size())) {
    fail("{} is cut off: tensor {} ends at byte {} of {}; download or copy the file again", file, name,
         offsets[1], data.size());
  }
  tensor.data = reinterpret_cast<const std::byte*>(data.data()) + offsets[0];
  return tensor;
}

// The format requires that the tensors cover the data exactly.
void check_coverage(std::vector<StoredTensor>& tensors, std::string_view data, const std::string& file) {
  std::sort(tensors.begin(), tensors.end(), [](const StoredTensor& left, const StoredTensor& right) {
    return std::pair(left.data, left.bytes) < std::pair(right.data, right.bytes);
  });
  const auto* position = reinterpret_cast<const std::byte*>(data.data());
  const std::byte* end = position + data.size();
  std::string_view previous;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.data < position) fail("{}: tensors {} and {} overlap", file, previous, tensor.name);
    if (tensor.data > position) fail("{} has unclaimed bytes before tensor {}", file, tensor.name);
    position += tensor.bytes;
    previous = tensor.name;
  }
  if (position != end) fail("{} has {} bytes after its last tensor", file, end - position);
}

std::vector<StoredTensor> parse_file(std::string_view bytes, const std::string& file) {
  const auto [header_text, data] = split_file(bytes, file);
  const Json header = parse_json(header_text, "the header of " + file);
  if (!header.is_object()) fail("{} is not a safetensors file", file);
  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") tensors.push_back(parse_entry(name, entry, data, file));
  }
  check_coverage(tensors, data, file);
  return tensors;
}

std::vector<std::string> file_names(const fs::path& folder) {
  std::error_code error;
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder, error)) names.push_back(entry.path().filename());
  if (error) fail("cannot open {}: {}", folder.string(), error.message());
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace

std::string shape_text(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t extent : shape) text += formatted("{}{}", text.empty() ? "" : ", ", extent);
  return formatted("[{}]", text);
}

DType StoredTensor::float_type() const {
  if (dtype == "BF16") return DType::kBFloat16;
  if (dtype == "F16") return DType::kFloat16;
  if (dtype == "F32") return DType::kFloat32;
  fail("{}: tensor {} is {}; weights must be BF16, F16 or F32", file, name, dtype);
}

void StoredTensor::expect_shape(const std::vector<int64_t>& expected) const {
  if (shape == expected) return;
  fail("{}: tensor {} has shape {}, but config.json implies {}", file, name, shape_text(shape),
       shape_text(expected));
}

Safetensors::Safetensors(const fs::path& folder) {
  if (std::error_code ignored; fs::is_regular_file(folder, ignored)) {
    source_ = folder;
    add_file(source_);
    return;
  }
  const std::vector<std::string> files = file_names(folder);
  if (std::binary_search(files.begin(), files.end(), kWeightsFile)) {
    source_ = folder / kWeightsFile;
    add_file(source_);
    return;
  }
  if (!std::binary_search(files.begin(), files.end(), kWeightsIndexFile)) {
    refuse_missing_weights(folder.string(), files);
  }
  source_ = folder / kWeightsIndexFile;
  for (const auto& [shard, tensors] : read_weights_index(source_)) {
    const std::string file = folder / shard;
    add_file(file);
    for (const std::string& name : tensors) {
      const auto found = entries_.find(name);
      if (found == entries_.end() || found->second.tensor.file != file) {
        fail("{} lacks tensor {}, which {} places there", file, name, kWeightsIndexFile);
      }
    }
  }
}

Safetensors::Safetensors(Safetensors&&) noexcept = default;
Safetensors& Safetensors::operator=(Safetensors&&) noexcept = default;
Safetensors::~Safetensors() = default;

void Safetensors::add_file(const fs::path& path) {
  files_.push_back(std::make_unique<MappedFile>(path));
  for (StoredTensor& tensor : parse_file(files_.back()->bytes(), path)) {
    tensor.mapping = files_.back()->mapping();
    const auto [entry, added] = entries_.try_emplace(tensor.name, Entry{tensor});
    if (!added) fail("tensor {} is in both {} and {}", tensor.name, entry->second.tensor.file, tensor.file);
  }
}

bool Safetensors::contains(std::string_view name) const { return entries_.contains(name); }

std::vector<std::string> Safetensors::names() const {
  std::vector<std::string> result;
  result.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) result.push_back(name);
  return result;
}

const StoredTensor& Safetensors::read(std::string_view name) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail("{} has no tensor {}", source_, name);
  found->second.was_read = true;
  return found->second.tensor;
}

std::vector<std::string> Safetensors::unread() const {
  std::vector<std::string> result;
  for (const auto& [name, entry] : entries_) {
    if (!entry.was_read) result.push_back(name);
  }
  return result;
}

void Safetensors::release(const StoredTensor& tensor) { MappedFile::release(tensor.data, tensor.bytes); }

}  // namespace katydid
