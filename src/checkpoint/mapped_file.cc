#include "checkpoint/mapped_file.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdint>

namespace katydid {

// A named pipe must not hang the start.
MappedFile::MappedFile(const std::filesystem::path& path) : file_(path, O_RDONLY | O_NONBLOCK) {
  struct stat status = {};
  if (fstat(file_.number(), &status) != 0 || !S_ISREG(status.st_mode))
    fail("{} is not a file", path.string());
  size_ = static_cast<size_t>(status.st_size);
  if (size_ == 0) return;
  address_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file_.number(), 0);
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
