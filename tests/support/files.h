#pragma once

#include <filesystem>
#include <string_view>

namespace katydid::testing {

// A path inside the checkout, which is found from the working directory so that the tests can travel.
std::filesystem::path repository_path(std::string_view relative);

// A fresh folder that is removed with everything in it.
class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path write(std::string_view name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

}  // namespace katydid::testing
