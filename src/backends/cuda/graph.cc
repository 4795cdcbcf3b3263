#include "backends/cuda/graph.h"

#include "backends/cuda/launch_observer.h"

namespace katydid::cuda {

Graph::Graph(const Device& device, const std::function<void()>& work) {
  check(cudaStreamBeginCapture(device.stream(), cudaStreamCaptureModeRelaxed), "starting a graph");
  if (LaunchObserver::current != nullptr) LaunchObserver::current->began_graph();
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    // The stream stays unusable until its capture ends.
    if (cudaStreamEndCapture(device.stream(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(device.stream(), &graph), "recording a graph");
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&executable, graph, 0);
  cudaGraphDestroy(graph);
  check(status, "building a graph");
  executable_.reset(executable);
  if (LaunchObserver::current != nullptr) LaunchObserver::current->ended_graph(executable);
  check(cudaGraphUpload(executable, device.stream()), "uploading a graph");
}

void Graph::replay(const Device& device) const {
  check(cudaGraphLaunch(executable_.get(), device.stream()), "replaying a graph");
  if (LaunchObserver::current != nullptr) LaunchObserver::current->replayed(executable_.get());
}

Event::Event(bool timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
        "creating an event");
  event_.reset(event);
}

void Event::record(const Device& device) const {
  check(cudaEventRecord(event_.get(), device.stream()), "recording an event");
}

void Event::wait() const { check(cudaEventSynchronize(event_.get()), "running a step"); }

bool Event::has_passed() const {
  const cudaError_t status = cudaEventQuery(event_.get());
  if (status == cudaErrorNotReady) return false;
  check(status, "running a step");
  return true;
}

void Event::hold_back(const Device& device) const {
  check(cudaStreamWaitEvent(device.stream(), event_.get()), "ordering two streams");
}

float Event::milliseconds_since(const Event& earlier) const {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()), "reading a timer");
  return milliseconds;
}

}  // namespace katydid::cuda
