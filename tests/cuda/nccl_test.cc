// NCCL refuses ranks that share a GPU, so one GPU can try its calls only with a communicator of one rank.

#include <gmock/gmock.h>

#include <atomic>
#include <numeric>

#include "backends/cuda/collectives.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/portable/rows.h"
#include "base/error.h"
#include "tests/support/errors.h"

namespace katydid::cuda {
namespace {

class OnlyRank final : public Communicator {
 public:
  int32_t rank() const override { return 0; }
  int32_t size() const override { return 1; }
  bool within_process() const override { return reachable; }
  double patience_seconds() const override { return 60; }
  void all_reduce(std::span<float> /*values*/) override {}
  void abort(const std::string& /*reason*/) override { lost_ = true; }
  std::optional<std::string> failure() const override {
    return lost_ ? std::optional<std::string>("rank 7 is lost") : std::nullopt;
  }

  // The verdict of a trial is one letter.
  void all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    std::ranges::copy(own, all.begin());
    if (own.size() == 1 && ++trials_ == spoilt_trial) all[0] = std::byte{'n'};
  }

  bool reachable = true;
  int32_t spoilt_trial = 0;  // NCCL's is the first, and the peers' the second

 private:
  int32_t trials_ = 0;
  std::atomic<bool> lost_ = false;
};

// The parameter is the GPU.
class Nccl : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (const auto obstacle = cuda_obstacle(GetParam())) GTEST_SKIP() << *obstacle;
    device_.emplace(GetParam(), false);
    if (OnlyRank probe; !NcclLink::connect(*device_, probe)) GTEST_SKIP() << "NCCL is not installed";
    collectives_.emplace(*device_, false);
  }

  // Logits pass through a kernel, a sum, another kernel and a gathering, plainly and then in a graph.
  void check_a_step() {
    constexpr int32_t kRows = 3;
    constexpr int32_t kColumns = 64;
    const Buffer memory = device_->allocate_zeroed(size_t{5} * 1024);
    const auto tensor = [&](int64_t place, DType type) {
      return Tensor{static_cast<std::byte*>(memory.get()) + 1024 * place, type, kRows, kColumns};
    };
    const Tensor input = tensor(0, DType::kBFloat16);
    const Tensor summed = tensor(1, DType::kBFloat16);
    const AllGather gather{tensor(2, DType::kFloat32), kColumns, tensor(3, DType::kFloat32),
                           tensor(4, DType::kFloat32)};
    const auto step = [&] {
      portable::run_convert(*device_, input, summed);
      collectives_->run(AllReduce{summed});
      portable::run_convert(*device_, summed, gather.input);
      collectives_->run(gather);
    };
    const Graph graph(*device_, step);
    for (int32_t round = 0; round < 3; ++round) {
      std::vector<float> expected(size_t{kRows} * kColumns);
      std::iota(expected.begin(), expected.end(), static_cast<float>(round));
      std::vector<uint16_t> narrow(expected.size());
      std::ranges::transform(expected, narrow.begin(), narrow_to_bfloat16);
      device_->copy(input.data, narrow.data(), input.bytes());
      round == 1 ? step() : graph.replay(*device_);
      const Event ended;
      ended.record(*device_);
      collectives_->wait_for(ended);
      std::vector<float> actual(expected.size());
      device_->copy(actual.data(), gather.out.data, gather.out.bytes());
      device_->synchronize();
      EXPECT_EQ(actual, expected);
    }
  }

  OnlyRank ranks_;
  std::optional<Device> device_;
  std::optional<Collectives> collectives_;
};

INSTANTIATE_TEST_SUITE_P(cuda, Nccl, ::testing::Values(0));

TEST_P(Nccl, PeersThatPassTheirTrialWorkBesideIt) {
  collectives_->join(ranks_);
  EXPECT_TRUE(collectives_->uses_peers() && collectives_->uses_nccl());
  check_a_step();
}

TEST_P(Nccl, TakesOverFromPeersThatFailTheirTrial) {
  ranks_.spoilt_trial = 2;
  collectives_->join(ranks_);
  EXPECT_TRUE(!collectives_->uses_peers() && collectives_->uses_nccl());
  check_a_step();
}

TEST_P(Nccl, ServesAloneBetweenProcessesUntilARankIsLost) {
  ranks_.reachable = false;
  EXPECT_FAILS_WITH(Collectives(*device_, true).join(ranks_), "--enable-deterministic-inference");
  collectives_->join(ranks_);
  EXPECT_FALSE(collectives_->uses_peers());
  check_a_step();
  ranks_.abort({});
  EXPECT_FAILS_WITH(collectives_->wait_for(Event()), "rank 7 is lost");
}

}  // namespace
}  // namespace katydid::cuda
