#pragma once

#include <cstdint>
#include <vector>

#include "base/thread_pool.h"
#include "engine/loaded_model.h"
#include "engine/step_runner.h"
#include "parallel/group_communicator.h"
#include "parallel/message.h"

namespace katydid {

// The ranks of one copy of the model, as one process sees them. Each runs every batch whole and draws the
// same tokens, so only the first one's results are read. The first process makes the calls for all, even if
// none of the ranks is its own, and the others `follow`. A call that throws has failed all the ranks.
class Replica final : public StepRunner {
 public:
  // `own` are this process's ranks. `processes` may be null.
  Replica(const GroupExtent& extent, std::vector<LoadedModel*> own, RankHealth& health, Processes* processes);

  void launch(const Batch& batch) override;
  void supply_masks(std::span<const uint32_t> masks) override;
  StepResult collect() override;
  // Other processes are sent the weights.
  void place_adapter(int32_t slot, const AdapterWeights& weights) override;
  // Returns once the other processes have made every call so far. With `last`, their `follow` then returns.
  void settle(bool last);

  // Makes the first process's calls on this one's ranks.
  void follow();

 private:
  enum class Call : uint8_t { kLaunch, kSupplyMasks, kCollect, kAdapterValues, kPlaceAdapter, kSettle };

  template <typename... Values>
  void tell_followers(Call call, const Values&... values);
  template <typename Work>
  void on_own_ranks(const Work& work);
  void answer(Message message);

  GroupExtent extent_;
  std::vector<LoadedModel*> own_;
  RankHealth& health_;
  Processes* processes_;
  std::vector<int32_t> followers_;  // only the first process has any
  ThreadPool threads_;              // one for each rank
};

}  // namespace katydid
