#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ops/communicator.h"

namespace katydid {

class Processes;
class RankHealth;

// Where the ranks of one copy of the model are: an equal number in each of a run of processes.
struct GroupExtent {
  int32_t replica = 0;
  int32_t first_process = 0;
  int32_t processes = 1;
  int32_t ranks_in_each = 1;
};

// One for each of this process's ranks in the group, for as many threads. `processes` must outlive them, and
// may be null if the group has only this one.
std::vector<std::unique_ptr<Communicator>> make_communicators(const GroupExtent& extent,
                                                              std::shared_ptr<RankHealth> health,
                                                              Processes* processes);

}  // namespace katydid
