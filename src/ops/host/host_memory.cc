#include "ops/host/host_memory.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace katydid {
namespace {

// A Buffer's deleter is given only an address, so the mapping's length is kept just before it.
constexpr size_t kHeaderBytes = 4096;

void release(void* data) {
  void* mapping = static_cast<std::byte*>(data) - kHeaderBytes;
  munmap(mapping, *static_cast<size_t*>(mapping));
}

}  // namespace

Buffer allocate_host_memory(size_t bytes) {
  const size_t length = bytes + kHeaderBytes;
  errno = ENOMEM;
  void* mapping = length < bytes
                      ? MAP_FAILED
                      : mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    const char* reason = std::strerror(errno);
    fail("out of memory: cannot allocate {} ({})", formatted_bytes(bytes), reason);
  }
  *static_cast<size_t*>(mapping) = length;
  return {static_cast<std::byte*>(mapping) + kHeaderBytes, release};
}

}  // namespace katydid
