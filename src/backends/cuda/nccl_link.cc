#include "backends/cuda/nccl_link.h"

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "base/shared_library.h"

namespace katydid::cuda {
namespace {

// The little of NCCL 2's interface that is needed, so that a build needs no header of it.
constexpr int kSuccess = 0;
constexpr int kSum = 0;
constexpr int kFloat32 = 7;
constexpr int kBFloat16 = 9;
// Older ones cannot say what went wrong.
constexpr int kOldestVersion = 21300;

struct UniqueId {
  std::array<char, 128> bytes;
};

struct Nccl {
  Nccl() {
    const SharedLibrary library{"libnccl.so.2", "libnccl.so"};
    if (!library.loaded()) return;
    int (*get_version)(int*) = nullptr;
    library.bind(get_version, "ncclGetVersion");
    if (get_version(&version) != kSuccess || version < kOldestVersion)
      fail("NCCL 2.13 or later is needed, and the one installed is {}", version);
    library.bind(get_unique_id, "ncclGetUniqueId");
    library.bind(init_rank, "ncclCommInitRank");
    library.bind(destroy, "ncclCommDestroy");
    library.bind(abort, "ncclCommAbort");
    library.bind(get_async_error, "ncclCommGetAsyncError");
    library.bind(all_reduce, "ncclAllReduce");
    library.bind(all_gather, "ncclAllGather");
    library.bind(error_string, "ncclGetErrorString");
    library.bind(last_error, "ncclGetLastError");
  }

  void check(int status, const char* action) const {
    if (status == kSuccess) return;
    fail("NCCL failed while {}: {} ({})", action, error_string(status), last_error(nullptr));
  }

  int version = 0;  // 0 where it is not installed
  int (*get_unique_id)(UniqueId*) = nullptr;
  int (*init_rank)(void**, int, UniqueId, int) = nullptr;
  int (*destroy)(void*) = nullptr;
  int (*abort)(void*) = nullptr;
  int (*get_async_error)(void*, int*) = nullptr;
  int (*all_reduce)(const void*, void*, size_t, int, int, void*, cudaStream_t) = nullptr;
  int (*all_gather)(const void*, void*, size_t, int, void*, cudaStream_t) = nullptr;
  const char* (*error_string)(int) = nullptr;
  const char* (*last_error)(void*) = nullptr;
};

const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

}  // namespace

std::unique_ptr<NcclLink> NcclLink::connect(const Device& device, Communicator& ranks) {
  const auto [oldest, newest] = std::ranges::minmax(ranks.gather_from_all(nccl().version));
  if (oldest == 0) return nullptr;
  if (oldest != newest) fail("the ranks have different versions of NCCL: {} and {}", oldest, newest);
  UniqueId id{};
  if (ranks.rank() == 0) nccl().check(nccl().get_unique_id(&id), "starting");
  // This also shows that every rank is about to join, which NCCL would wait for without a limit.
  id = ranks.gather_from_all(id).front();
  std::unique_ptr<NcclLink> link(new NcclLink(device, ranks.rank()));
  device.make_current();
  void* communicator = nullptr;
  nccl().check(nccl().init_rank(&communicator, ranks.size(), id, ranks.rank()), "connecting the GPUs");
  link->communicator_ = communicator;
  return link;
}

NcclLink::~NcclLink() {
  if (communicator_ != nullptr) nccl().destroy(communicator_);
}

void* NcclLink::usable() const {
  if (communicator_ == nullptr) fail("the link to the other ranks has been given up");
  return communicator_;
}

void NcclLink::all_reduce(const Tensor& rows) const {
  const std::lock_guard lock(mutex_);
  nccl().check(
      nccl().all_reduce(rows.data, rows.data, rows.elements(), kBFloat16, kSum, usable(), device_.stream()),
      "summing over the ranks");
  device_.follow_foreign_work();
}

void NcclLink::all_gather(float* all, size_t count) const {
  const std::lock_guard lock(mutex_);
  nccl().check(nccl().all_gather(all + rank_ * count, all, count, kFloat32, usable(), device_.stream()),
               "gathering from the ranks");
  device_.follow_foreign_work();
}

void NcclLink::check_progress() const {
  const std::lock_guard lock(mutex_);
  int status = kSuccess;
  nccl().check(nccl().get_async_error(usable(), &status), "reporting its state");
  nccl().check(status, "running a step");
}

void NcclLink::abort() {
  const std::lock_guard lock(mutex_);
  if (communicator_ == nullptr) return;
  // It returns only once the other ranks of this machine have aborted too, which a lost one never does.
  std::thread([gpu = device_.index(), communicator = std::exchange(communicator_, nullptr)] {
    cudaSetDevice(gpu);
    nccl().abort(communicator);
  }).detach();
}

}  // namespace katydid::cuda
