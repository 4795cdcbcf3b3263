#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace katydid {

// Runs the tasks of one short job after another on all cores. Threads spin between jobs that follow closely,
// and otherwise sleep. A job waits only for threads that have claimed one of its tasks, so on a crowded
// machine it goes on without those that have no core.
class ThreadPool {
 public:
  // The caller of `run` counts as one of the threads.
  explicit ThreadPool(int32_t threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int32_t threads() const { return static_cast<int32_t>(workers_.size()) + 1; }

  // Calls body(task, thread) for each task below `tasks`, starting them in order, with `thread` below
  // threads(). When all have ended, rethrows the first exception. One call at a time, and none from within a
  // task.
  template <typename Body>
  void run(int64_t tasks, const Body& body) {
    run_job({tasks, &body, [](const void* context, int64_t task, int32_t thread) {
               (*static_cast<const Body*>(context))(task, thread);
             }});
  }

 private:
  struct Job {
    int64_t tasks = 0;
    const void* context = nullptr;
    void (*call)(const void* context, int64_t task, int32_t thread) = nullptr;
  };

  // Where threads wait for a condition on atomics, at no cost to its maker while none of them sleeps.
  class Signal {
   public:
    template <typename Condition>
    void wait_until(const Condition& condition);
    void notify();

   private:
    std::atomic<int32_t> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void run_job(const Job& job);
  void work(int32_t thread);
  void stop();

  // A claim is made before the job is read, so a thread that arrives late can never act on a stale one.
  alignas(64) std::atomic<int64_t> unclaimed_ = 0;
  Job job_;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  Signal started_;
  Signal finished_;
  std::vector<std::thread> workers_;
};

}  // namespace katydid
