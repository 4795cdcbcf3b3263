#include "checkpoint/mapped_file.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdint>

#include "checkpoint/descriptor.h"

namespace katydid {

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK);  // a named pipe must not hang the start
  struct stat status = {};
  if (fstat(file.number(), &status) != 0 || !S_ISREG(status.st_mode)) fail("{} is not a file", path.string());
  size_ = static_cast<size_t>(status.st_size);
  if (size_ == 0) return;
  address_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (address_ == MAP_FAILED) fail("cannot map {} into memory: {}", path.string(), std::strerror(errno));
}

MappedFile::~MappedFile() {
  if (address_ != nullptr) munmap(address_, size_);
}

void MappedFile::release(const void* start, size_t size) {
  if (size == 0) return;
  const size_t lead = reinterpret_cast<uintptr_t>(start) % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  madvise(const_cast<char*>(static_cast<const char*>(start)) - lead, lead + size, MADV_DONTNEED);
}

}  // namespace katydid
