#include <future>

#include "base/random.h"
#include "parallel/thread_communicator.h"
#include "tests/support/errors.h"

namespace katydid {
namespace {

// Their sizes differ so much that another order of adding gives other bits.
float value_of(int32_t rank, int32_t call, size_t index) {
  return random_signed(rank + 100 * call, index) * (rank % 2 == 0 ? 1 : 1000);
}

TEST(CommunicatorTest, SumsInRankOrderAndGathersCallAfterCall) {
  constexpr int32_t kRanks = 3;
  const auto communicators = make_thread_communicators(kRanks, 600);
  std::vector<std::future<void>> ranks;
  ranks.reserve(kRanks);
  for (const auto& communicator : communicators) {
    ranks.push_back(std::async(std::launch::async, [&own = *communicator] {
      for (int32_t call = 0; call < 300; ++call) {
        std::vector<float> values(call % 50);
        std::vector<float> sums(values.size());
        for (size_t index = 0; index < values.size(); ++index) {
          values[index] = value_of(own.rank(), call, index);
          for (int32_t rank = 0; rank < kRanks; ++rank) sums[index] += value_of(rank, call, index);
        }
        own.all_reduce(values);
        EXPECT_EQ(values, sums);
        if (call % 3 > 0) continue;
        EXPECT_EQ(own.gather_from_all(call + own.rank()), (std::vector{call, call + 1, call + 2}));
      }
    }));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

TEST(CommunicatorTest, AnAbortEndsAWaitWithTheFirstReason) {
  const auto communicators = make_thread_communicators(2, 600);
  std::future<void> waiting = std::async(std::launch::async, [&] { communicators[0]->gather_from_all(1); });
  communicators[1]->abort("first");
  communicators[1]->abort("second");
  EXPECT_FAILS_WITH(waiting.get(), "first");
  EXPECT_EQ(communicators[0]->failure(), "first");
}

TEST(CommunicatorTest, ALongWaitFailsTheGroup) {
  const auto communicators = make_thread_communicators(2, 0.05);
  EXPECT_FAILS_WITH(communicators[1]->gather_from_all(1), "rank 1 waited");
  EXPECT_FAILS_WITH(communicators[0]->gather_from_all(1), "rank 1 waited");
}

}  // namespace
}  // namespace katydid
