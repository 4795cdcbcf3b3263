#include "backends/cuda/collectives.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "backends/cuda/portable/peer_collectives.h"
#include "backends/cuda/portable/rows.h"
#include "base/error.h"
#include "base/log.h"
#include "ops/op_check.h"

namespace katydid::cuda {
namespace {

// What a rank sends to all its peers together takes about 10 us of NVLink at this size. From there on NCCL,
// which sends less in more hops, should win. That is an estimate: it has not been measured.
constexpr size_t kMostPeerBytes = size_t{4} << 20;

constexpr int32_t kTrialColumns = 8 * kPeerThreads;
constexpr double kTrialSeconds = 3;

// Small whole numbers, whose sums are exact in BF16 in any order. Of more than 8 ranks, each adds to only
// some.
float trial_value(int32_t rank, int32_t ranks, int64_t index) {
  const int32_t turns = divide_up(ranks, kMostPeers);
  return index % turns != rank % turns ? 0 : static_cast<float>((index + 5 * int64_t{rank}) % 61 - 30);
}

void copy_columns(const Device& device, const float* source, int32_t source_stride, float* destination,
                  int32_t destination_stride, int32_t rows, int32_t columns) {
  check(cudaMemcpy2DAsync(destination, sizeof(float) * destination_stride, source,
                          sizeof(float) * source_stride, sizeof(float) * columns, rows,
                          cudaMemcpyDeviceToDevice, device.stream()),
        "copying logits");
}

}  // namespace

void Collectives::join(Communicator& ranks) {
  ranks_ = &ranks;
  peers_ = PeerLinks::connect(device_, ranks);
  // NCCL refuses ranks that share a GPU.
  const bool shared = peers_ && peers_->peers().shared_gpu;
  if (!shared) nccl_ = NcclLink::connect(device_, ranks);
  if (nccl_) try_out_nccl();
  if (peers_) try_out_peers();
  if (!peers_ && shared) fail("ranks that share a GPU could not exchange sums");
  if (!peers_ && !nccl_) fail("these GPUs need NCCL to work together, and libnccl.so.2 could not be loaded");
  if (!peers_ && ordered_) {
    fail(
        "--enable-deterministic-inference needs at most {} GPUs that one process drives and that reach each "
        "other's memory, since NCCL's sums depend on the batch",
        kMostPeers);
  }
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  if (ranks.rank() != 0) return;
  if (!nccl_ && !shared)
    log_message(LogLevel::kWarning, "libnccl.so.2 could not be loaded, so long prompts will be slower");
  log_message(LogLevel::kInfo, "the ranks are linked by {}",
              !nccl_ ? "peer memory" : (peers_ ? "peer memory and NCCL" : "NCCL"));
}

// The rows are summed one at a time at first, as in decoding, and then the rest together.
bool Collectives::sums_rightly(const std::function<void(const Tensor&)>& all_reduce, int32_t rows) {
  constexpr int32_t kSingleRows = 8;
  std::vector<uint16_t> values(size_t{1} * rows * kTrialColumns);
  for (int64_t index = 0; index < std::ssize(values); ++index)
    values[index] = narrow_to_bfloat16(trial_value(ranks_->rank(), ranks_->size(), index));
  const size_t bytes = values.size() * sizeof(uint16_t);
  const Buffer memory = allocate_device(bytes);
  device_.copy(memory.get(), values.data(), bytes);
  device_.synchronize();
  ranks_->gather_from_all(0);
  for (int32_t row = 0; row <= kSingleRows; ++row) {
    all_reduce({static_cast<uint16_t*>(memory.get()) + ptrdiff_t{row} * kTrialColumns, DType::kBFloat16,
                row < kSingleRows ? 1 : rows - kSingleRows, kTrialColumns});
  }
  const Event summed;
  summed.record(device_);
  wait_for(summed);
  device_.copy(values.data(), memory.get(), bytes);
  device_.synchronize();
  bool right = true;
  for (int64_t index = 0; index < std::ssize(values); ++index) {
    float sum = 0;
    for (int32_t rank = 0; rank < ranks_->size(); ++rank) sum += trial_value(rank, ranks_->size(), index);
    right = right && widen_bfloat16(values[index]) == sum;
  }
  return std::ranges::count(ranks_->gather_from_all(right ? 'y' : 'n'), 'n') == 0;
}

// NCCL connects, and takes memory, when it first meets a kind and size of collective. That should come before
// memory is planned and graphs are recorded.
void Collectives::try_out_nccl() {
  if (!sums_rightly([&](const Tensor& rows) { nccl_->all_reduce(rows); }, 2 * kMostPeerBlocks))
    fail("NCCL gave wrong sums in its trial");
  constexpr int32_t kLargeRows = 4096;
  const Tensor large{nullptr, DType::kBFloat16, kLargeRows, kTrialColumns};
  const Buffer memory = device_.allocate_zeroed(large.bytes());
  // Taking memory can wait for a peer's GPU, so no kernel may be waiting for this rank meanwhile.
  device_.synchronize();
  ranks_->gather_from_all(0);
  for (int32_t rows = kLargeRows; rows > 0; rows /= 4) {
    const Tensor part{memory.get(), large.type, rows, large.columns};
    nccl_->all_reduce(part);
    nccl_->all_gather(part.as<float>(), part.bytes() / sizeof(float) / ranks_->size());
  }
  const Event ended;
  ended.record(device_);
  wait_for(ended);
}

// The peers must give the sums that NCCL has just given.
void Collectives::try_out_peers() {
  // Out of sight meanwhile, since running out of patience here is no failure of the ranks.
  std::unique_ptr<PeerLinks> links = std::move(peers_);
  Peers peers = links->peers();
  peers.patience_nanoseconds =
      static_cast<uint64_t>(1e9 * std::min(kTrialSeconds, ranks_->patience_seconds() / 2));
  const auto all_reduce = [&](const Tensor& rows) { portable::run_all_reduce(device_, {rows}, peers); };
  if (sums_rightly(all_reduce, 2 * kMostPeerBlocks) && !links->has_given_up()) {
    peers_ = std::move(links);
  } else if (nccl_ && ranks_->rank() == 0) {
    log_message(LogLevel::kWarning, "sums through peer memory differ from NCCL's, which will do them all");
  }
}

bool Collectives::prefers_peers(size_t bytes) const {
  return peers_ && (!nccl_ || ordered_ || bytes * std::max(1, ranks_->size() - 1) <= kMostPeerBytes);
}

void Collectives::run(const AllReduce& op) const {
  if (ranks_ == nullptr || op.rows.rows == 0) return;
  if (prefers_peers(op.rows.bytes())) {
    portable::run_all_reduce(device_, op, peers_->peers());
  } else {
    nccl_->all_reduce(op.rows);
  }
}

void Collectives::run(const AddNorm& op) const {
  if (prefers_peers(op.pending.bytes()) && portable::can_fuse(op, peers_->peers()))
    return portable::run_add_norm(device_, op, peers_->peers());
  run(AllReduce{op.pending});
  portable::run_add_norm(device_, op);
}

void Collectives::run(const AllGather& op) const {
  const int32_t rank = ranks_ != nullptr ? ranks_->rank() : 0;
  const int32_t ranks = ranks_ != nullptr ? ranks_->size() : divide_up(op.out.columns, op.share);
  check_op(op, rank, ranks);
  const int32_t rows = op.out.rows;
  const size_t count = size_t{1} * rows * op.share;
  if (rows == 0) return;
  if (prefers_peers(count * sizeof(float))) return portable::run_all_gather(device_, op, peers_->peers());
  const auto* input = op.input.as<float>();
  auto* out = op.out.as<float>();
  if (ranks_ == nullptr) {
    check(cudaMemsetAsync(out, 0, op.out.bytes(), device_.stream()), "clearing logits");
    return copy_columns(device_, input, op.input.columns, out, op.out.columns, rows, op.input.columns);
  }
  auto* all = op.scratch.as<float>();
  copy_columns(device_, input, op.input.columns, all + rank * count, op.share, rows, op.input.columns);
  nccl_->all_gather(all, count);
  for (int32_t sender = 0; sender < ranks; ++sender) {
    const int32_t first = sender * op.share;
    copy_columns(device_, all + sender * count, op.share, out + first, op.out.columns, rows,
                 std::min(op.share, op.out.columns - first));
  }
}

void Collectives::check_health() const {
  if (const std::optional<std::string> reason = ranks_->failure()) throw Error(*reason);
  if (peers_ && peers_->has_given_up())
    fail("a GPU waited {} s for another rank's sums", ranks_->patience_seconds());
  if (nccl_) nccl_->check_progress();
}

// NCCL's kernels wait without a limit, and report errors only when asked.
void Collectives::wait_for(const Event& event) {
  if (ranks_ == nullptr) return event.wait();
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  try {
    for (Clock::time_point checked = start; !event.has_passed(); std::this_thread::yield()) {
      if (Clock::now() - checked < std::chrono::milliseconds(2)) continue;
      checked = Clock::now();
      check_health();
      if (std::chrono::duration<double>(checked - start).count() > ranks_->patience_seconds())
        fail("rank {} waited {} s for its GPU and the other ranks", ranks_->rank(),
             ranks_->patience_seconds());
    }
    check_health();
  } catch (const Error& error) {
    ranks_->abort(error.what());
    abandon();
    throw Error(ranks_->failure().value_or(error.what()));
  }
}

// The rank's own thread may never come back to collect its step, and freeing memory would wait for that.
void Collectives::watch(const std::stop_token& stop) {
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  while (!never.wait_for(lock, stop, std::chrono::milliseconds(100), [&] { return stop.stop_requested(); })) {
    if (has_failed()) return abandon();
  }
}

void Collectives::abandon() {
  if (peers_) peers_->give_up();
  if (nccl_) nccl_->abort();
}

}  // namespace katydid::cuda
