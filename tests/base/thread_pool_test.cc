#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <latch>

#include "base/error.h"
#include "tests/support/errors.h"

namespace katydid {
namespace {

TEST(ThreadPool, RunsEveryTaskOnceAndNoTwoAtATimeOnAThread) {
  for (const int32_t threads : {1, 2, 9}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<int>> busy(threads);
    for (int64_t job = 0; job < 3000; ++job) {
      std::vector<int> runs(job % 23);
      pool.run(std::ssize(runs), [&](int64_t task, int32_t thread) {
        runs[task] += ++busy.at(thread);
        --busy[thread];
      });
      ASSERT_EQ(runs, std::vector<int>(runs.size(), 1)) << threads << " threads, job " << job;
    }
  }
}

TEST(ThreadPool, WakesEverySleepingThread) {
  ThreadPool pool(4);
  for (int job = 0; job < 5; ++job) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    std::latch together(4);
    std::atomic<int> seen = 0;
    pool.run(4, [&](int64_t /*task*/, int32_t thread) {
      seen |= 1 << thread;
      together.arrive_and_wait();
    });
    EXPECT_EQ(seen, 0b1111);
  }
}

TEST(ThreadPool, PassesOnAnExceptionAndCarriesOn) {
  ThreadPool pool(3);
  std::atomic<int> ended = 0;
  const auto body = [&](int64_t task, int32_t /*thread*/) {
    ++ended;
    if (task >= 40) fail("task went wrong");
  };
  EXPECT_FAILS_WITH(pool.run(50, body), "task went wrong");
  EXPECT_EQ(ended, 50);
  pool.run(10, body);
  EXPECT_EQ(ended, 60);
}

}  // namespace
}  // namespace katydid
