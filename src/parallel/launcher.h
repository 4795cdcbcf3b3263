#pragma once

#include <cstdint>
#include <optional>

namespace katydid {

// What started this process as one of several.
struct Launcher {
  enum class Kind : uint8_t { kOpenMpi, kMpich, kSlurm };

  Kind kind = Kind::kOpenMpi;
  int32_t processes = 0;
  bool prefers_mpich = false;  // where both families of library are installed

  const char* name() const { return kind == Kind::kSlurm ? "srun" : "mpirun"; }
};

// Reads the environment.
std::optional<Launcher> find_launcher();

}  // namespace katydid
