#include "base/thread_pool.h"

#include <pthread.h>

#include <chrono>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace katydid {
namespace {

// Longer than the usual gap between two ops or two steps, and much shorter than a time slice.
constexpr std::chrono::microseconds kSpinTime{150};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <typename Condition>
void ThreadPool::Signal::wait_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 32; ++spin) {
      if (condition()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, condition);
  --sleepers_;
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  // Passing through the lock keeps this from falling between a sleeper's last look and its sleep.
  {
    const std::scoped_lock lock(mutex_);
  }
  changed_.notify_all();
}

ThreadPool::ThreadPool(int32_t threads) {
  KATYDID_CHECK(threads >= 1);
  try {
    for (int32_t thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] {
        pthread_setname_np(pthread_self(), "katydid-compute");
        while (!stopping_) {
          started_.wait_until([this] { return unclaimed_ > 0 || stopping_; });
          work(thread);
        }
      });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run_job(const Job& job) {
  if (job.tasks <= 0) return;
  if (job.tasks == 1) {
    job.call(job.context, 0, 0);
    return;
  }
  job_ = job;
  unfinished_ = job.tasks;
  unclaimed_ = job.tasks;
  started_.notify();
  work(0);
  finished_.wait_until([this] { return unfinished_ == 0; });
  if (!failed_) return;
  failed_ = false;
  std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::work(int32_t thread) {
  int64_t done = 0;
  for (int64_t left = unclaimed_--; left > 0; left = unclaimed_--, ++done) {
    try {
      job_.call(job_.context, job_.tasks - left, thread);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) finished_.notify();
}

}  // namespace katydid
