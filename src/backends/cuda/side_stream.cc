#include "backends/cuda/side_stream.h"

#include <memory>
#include <utility>

namespace katydid::cuda {

SideStream::SideStream(const Device& device) : device_(device) {
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
}

SideStream::~SideStream() { cudaStreamDestroy(stream_); }

void SideStream::branch(const std::function<void()>& work) const {
  branched_.record(device_);
  const auto restore = [this](cudaStream_t own) { device_.stream_ = own; };
  const std::unique_ptr<CUstream_st, decltype(restore)> own(std::exchange(device_.stream_, stream_), restore);
  branched_.hold_back(device_);
  work();
  ended_.record(device_);
}

void SideStream::join() const { ended_.hold_back(device_); }

}  // namespace katydid::cuda
