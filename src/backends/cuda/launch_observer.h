#pragma once

namespace katydid::cuda {

// Lets a profiler follow which kernels a thread queues, whether one by one or in graphs.
class LaunchObserver {
 public:
  virtual ~LaunchObserver() = default;

  virtual void launched(const void* kernel) = 0;
  // What is launched between these two runs only when the graph is replayed.
  virtual void began_graph() = 0;
  virtual void ended_graph(const void* graph) = 0;
  virtual void replayed(const void* graph) = 0;

  static inline thread_local LaunchObserver* current = nullptr;
};

}  // namespace katydid::cuda
