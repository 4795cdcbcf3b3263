#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>

#include "base/mapping.h"
#include "checkpoint/descriptor.h"

namespace katydid {

// A whole file, mapped for reading.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return {static_cast<const char*>(address_), size_}; }
  Mapping mapping() const { return {static_cast<const std::byte*>(address_), file_.number()}; }

  // Takes the pages that hold part of a mapping out of the resident set. They come back when touched.
  static void release(const void* start, size_t size);

 private:
  Descriptor file_;
  void* address_ = nullptr;
  size_t size_ = 0;
};

}  // namespace katydid
