#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <thread>

#include "base/thread_pool.h"
#include "parallel/wait_clock.h"

namespace katydid {

// Calls body(thread) once on each of the pool's threads, of which the caller's is 0. So a rank keeps to one
// thread, as NCCL asks.
template <typename Body>
void on_each_thread(ThreadPool& pool, const Body& body) {
  std::atomic<int32_t> unclaimed = pool.threads();
  pool.run(pool.threads(), [&](int64_t /*task*/, int32_t thread) {
    --unclaimed;
    std::exception_ptr failure;
    try {
      body(thread);
    } catch (...) {
      failure = std::current_exception();
    }
    // A thread that went back sooner would take a second task.
    while (unclaimed > 0) {
      if (!wait_awake()) std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace katydid
