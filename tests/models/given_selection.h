#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ops/forwarding_backend.h"
#include "tests/models/model_driver.h"
#include "tests/support/expected.h"

namespace katydid::testing {

// Tokens that we selected and transformers did not, or the other way round.
struct Swaps {
  int64_t all = 0;
  int64_t far_from_cut_off = 0;
};

// Compares what each indexer selects with transformers' choice, and then has attention use the latter.
// tests/oracle/selection.py says why. It reads the device within a step, so it records no graphs.
class GivenSelection final : public ForwardingBackend {
 public:
  GivenSelection(std::unique_ptr<Backend> device, const std::vector<ExpectedSequence>& sequences)
      : ForwardingBackend(std::move(device)), sequences_(sequences) {}

  // Says what the next step is made of.
  void announce(const std::vector<ModelDriver::Piece>& pieces) { pieces_ = pieces; }
  // Those since the last call.
  Swaps take_swaps() { return std::exchange(swaps_, {}); }

  using ForwardingBackend::run;
  void reserve(const Capacity& capacity) override;
  void warm_up(const Forward& /*forward*/) override {}
  void launch(const Batch& batch, const Forward& forward) override;
  void run(const LatentAttention& op) override;

 private:
  void replace_row(const std::string& expected, const int32_t* pages, std::span<int32_t> row);

  const std::vector<ExpectedSequence>& sequences_;
  std::vector<ModelDriver::Piece> pieces_;
  Batch batch_;
  int32_t page_size_ = 0;
  size_t indexers_run_ = 0;  // in this step
  Swaps swaps_;
};

}  // namespace katydid::testing
