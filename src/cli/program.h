#pragma once

#include <string>
#include <vector>

namespace katydid::cli {

// Runs the `katydid` command, and returns its exit status.
int run_program(std::vector<std::string> arguments);

}  // namespace katydid::cli
