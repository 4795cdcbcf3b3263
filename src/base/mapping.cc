#include "base/mapping.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "base/error.h"

namespace katydid {

void Mapping::copy(void* destination, const void* source, size_t bytes) const {
  if (descriptor < 0) {
    std::memcpy(destination, source, bytes);
    return;
  }
  const off_t offset = static_cast<const std::byte*>(source) - start;
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor, static_cast<std::byte*>(destination) + done, bytes - done,
                                offset + static_cast<off_t>(done));
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      const std::string cause = count == 0 ? "it has shrunk since it was opened" : std::strerror(errno);
      std::error_code error;
      const std::string path =
          std::filesystem::read_symlink(formatted("/proc/self/fd/{}", descriptor), error);
      fail("cannot read {}: {}", error ? std::string("a mapped file") : path, cause);
    }
  }
}

}  // namespace katydid
