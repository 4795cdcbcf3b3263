#pragma once

#include <filesystem>
#include <string>

namespace katydid {

// A file's text without its byte-order mark. Line endings are left as they are.
std::string read_text_file(const std::filesystem::path& path);

}  // namespace katydid
