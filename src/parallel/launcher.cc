#include "parallel/launcher.h"

#include <charconv>
#include <cstdlib>
#include <cstring>

namespace katydid {
namespace {

int32_t count_in(const char* variable) {
  int32_t count = 0;
  if (const char* text = std::getenv(variable)) std::from_chars(text, text + std::strlen(text), count);
  return count;
}

// An mpirun may itself run under Slurm, and srun can speak MPICH's protocol. A batch script's own shell has
// SLURM_NTASKS but belongs to no step.
Launcher innermost_launcher() {
  if (const int32_t count = count_in("OMPI_COMM_WORLD_SIZE"); count > 0)
    return {Launcher::Kind::kOpenMpi, count};
  const int32_t tasks = count_in("SLURM_STEP_NUM_TASKS");
  const int32_t count = count_in("PMI_SIZE");
  if (tasks == 0 || count_in("MPI_LOCALNRANKS") > 0) return {Launcher::Kind::kMpich, count, true};
  return {Launcher::Kind::kSlurm, tasks, count > 0};
}

}  // namespace

std::optional<Launcher> find_launcher() {
  const Launcher launcher = innermost_launcher();
  return launcher.processes > 1 ? std::optional(launcher) : std::nullopt;
}

}  // namespace katydid
