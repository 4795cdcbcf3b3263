#pragma once

#include <functional>
#include <memory>

#include "backends/cuda/device.h"

namespace katydid::cuda {

// A recording of launches that replays with one call.
class Graph {
 public:
  // Records what `work` queues on the device's stream. Nothing runs yet.
  Graph(const Device& device, const std::function<void()>& work);

  void replay(const Device& device) const;

 private:
  std::unique_ptr<CUgraphExec_st, cudaError_t (*)(cudaGraphExec_t)> executable_{nullptr,
                                                                                cudaGraphExecDestroy};
};

// A point in the stream that the host can wait for or time.
class Event {
 public:
  explicit Event(bool timed = false);

  void record(const Device& device) const;
  void wait() const;
  bool has_passed() const;
  // Holds back what is queued on the device's stream from now on.
  void hold_back(const Device& device) const;
  float milliseconds_since(const Event& earlier) const;

 private:
  std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> event_{nullptr, cudaEventDestroy};
};

}  // namespace katydid::cuda
