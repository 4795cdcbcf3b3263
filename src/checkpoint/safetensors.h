#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/mapping.h"

namespace katydid {

class MappedFile;

// Such as "[2, 3]".
std::string shape_text(const std::vector<int64_t>& shape);

// A row-major tensor inside a mapped file.
struct StoredTensor {
  std::string name;
  std::string file;   // its path, for messages
  std::string dtype;  // as safetensors spells it: BF16, F32, I64, F8_E4M3 and so on
  std::vector<int64_t> shape;
  const std::byte* data = nullptr;  // not always aligned
  size_t bytes = 0;
  Mapping mapping;

  // Fails, naming the file and the tensor, unless dtype is BF16, F16 or F32.
  DType float_type() const;
  // Fails, naming the file, the tensor and both shapes, unless the shape is `expected`.
  void expect_shape(const std::vector<int64_t>& expected) const;
};

// A checkpoint's tensors by name. Opening checks every header against its file and reads no tensor data.
class Safetensors {
 public:
  // `folder` holds model.safetensors, or an index and the shards that it names. Or it is itself the one file.
  explicit Safetensors(const std::filesystem::path& folder);
  Safetensors(Safetensors&&) noexcept;
  Safetensors& operator=(Safetensors&&) noexcept;
  ~Safetensors();

  const std::string& source() const { return source_; }
  bool contains(std::string_view name) const;
  // Sorted.
  std::vector<std::string> names() const;

  // Fails, naming the checkpoint, when there is no such tensor. The result lives as long as this object.
  const StoredTensor& read(std::string_view name);
  // The names never passed to read, sorted. A weight that a model leaves unread would change its answers.
  std::vector<std::string> unread() const;

  // Takes a tensor's pages out of the resident set once it has been copied. Its data stays readable.
  static void release(const StoredTensor& tensor);

 private:
  struct Entry {
    StoredTensor tensor;
    bool was_read = false;
  };

  void add_file(const std::filesystem::path& path);

  std::string source_;  // the index, or the only file
  std::vector<std::unique_ptr<MappedFile>> files_;
  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace katydid
