#include "bench/gpu/latent_heads.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "backends/cuda/latent.h"
#include "base/error.h"
#include "bench/random_cache.h"
#include "ops/reference/reference_latent.h"

namespace katydid::bench {
namespace {

constexpr int32_t kRank = kMaxLatentRank;
constexpr int32_t kRotarySize = kMaxLatentRotarySize;
// Rotated queries, FP8 keys, the weights of the softmax and the output are each rounded to BF16.
constexpr double kTolerance = 0x1p-6;

Capacity capacity_for(const HeadsCase& shape) {
  return {.tokens = shape.batch * shape.queries,
          .slots = shape.batch,
          .logit_rows = shape.batch,
          .context = shape.context,
          .page_size = kPageSize,
          .vocabulary = 1,
          .latent_shape = LatentShape{.heads = shape.heads,
                                      .rank = kRank,
                                      .rotary_size = kRotarySize,
                                      .float8_cache = shape.float8_cache,
                                      .top_k = shape.top_k}};
}

class HeadsTrial {
 public:
  HeadsTrial(TestBench& bench, const HeadsCase& shape)
      : bench_(bench),
        shape_(shape),
        latent_(*capacity_for(shape).latent_shape),
        batch_(shuffled_batch(shape.batch, shape.context - shape.queries, shape.queries)),
        rows_(shape.batch * shape.queries),
        pages_(random_latent_pages(latent_, DType::kBFloat16)) {
    for (int32_t pair = 0; pair < shape.context * kRotarySize / 2; ++pair) {
      const float angle = 3 * random_signed(5, pair);
      rotary_table_.insert(rotary_table_.end(), {std::cos(angle), std::sin(angle)});
    }
    if (shape.top_k > 0) select_at_random();
    device_table_ = upload(rotary_table_);
    const Buffer pages = upload(pages_);
    const size_t cache_bytes = batch_.pages.size() * kPageSize * latent_.cache_bytes_per_token();
    do {
      const Set& set =
          sets_.emplace_back(Set{bench.random_input(DType::kBFloat16, rows_, shape.heads * kRank),
                                 bench.random_input(DType::kBFloat16, rows_, shape.heads * kRotarySize),
                                 bench.output(DType::kBFloat16, rows_, shape.heads * kRank),
                                 cuda::allocate_device(cache_bytes), upload(selection_)});
      for (size_t done = 0; done < cache_bytes; done += pages_.size()) {
        bench.device().copy(static_cast<std::byte*>(set.cache.get()) + done, pages.get(),
                            std::min(pages_.size(), cache_bytes - done));
      }
    } while (std::ssize(sets_) < TestBench::sets_for(cache_bytes + sets_[0].absorbed.bytes()));
    bench.device().synchronize();
  }

  double microseconds(const std::string& name) {
    const Capacity capacity = capacity_for(shape_);
    cuda::StepPlanner planner(bench_.device(), capacity);
    cuda::LatentAttender attender(bench_.device(), capacity);
    const cuda::StepPlan plan = planner.plan(batch_, {rows_, 0});
    attender.plan(batch_, plan.shape);
    const double time = bench_.microseconds(std::ssize(sets_), [&](int32_t call) {
      const Set& set = sets_[call % sets_.size()];
      attender.run({.shape = latent_,
                    .absorbed = set.absorbed,
                    .queries = set.queries,
                    .query_stride = kRotarySize,
                    .rotary_table = static_cast<const float*>(device_table_.get()),
                    .pairs = RotaryPairs::kNeighbours,
                    .scale = kScale,
                    .cache = set.cache.get(),
                    .selection = static_cast<const int32_t*>(set.selection.get()),
                    .out = set.out},
                   plan);
    });
    // The far corner, where edges are, and places at random.
    check(rows_ - 1, shape_.heads - 1, name);
    for (uint64_t sample = 0; sample < 3; ++sample) {
      check(static_cast<int32_t>(random_bits(sample, 0) % rows_),
            static_cast<int32_t>(random_bits(sample, 1) % shape_.heads), name);
    }
    return time;
  }

 private:
  static constexpr float kScale = 1.0F / 24;  // one over the root of the width of a key

  struct Set {
    OwnedTensor absorbed;
    OwnedTensor queries;
    OwnedTensor out;
    Buffer cache;
    Buffer selection;
  };

  template <typename Element>
  Buffer upload(const std::vector<Element>& elements) const {
    Buffer buffer = cuda::allocate_device(elements.size() * sizeof(Element));
    bench_.device().copy(buffer.get(), elements.data(), elements.size() * sizeof(Element));
    return buffer;
  }

  int32_t position_of(int32_t row) const { return shape_.context - shape_.queries + row % shape_.queries; }

  std::vector<int32_t> earlier_slots(int32_t row) const {
    return slots_of(&batch_.pages[batch_.sequences[row / shape_.queries].first_page], kPageSize,
                    position_of(row) + 1);
  }

  // Every subset is as likely as any other, and comes in rising order of position as the indexer leaves it.
  void select_at_random() {
    std::vector<int32_t> slots;
    selection_.resize(size_t{1} * rows_ * shape_.top_k);
    for (int32_t row = 0; row < rows_; ++row) {
      if (row % shape_.queries == 0) slots = earlier_slots(row + shape_.queries - 1);
      const uint64_t count = position_of(row) + 1;
      int32_t* out = &selection_[size_t{1} * row * shape_.top_k];
      for (uint64_t position = 0, wanted = shape_.top_k; position < count && wanted > 0; ++position) {
        *out = slots[position];
        const bool taken = ((random_bits(row, position) >> 32) * (count - position) >> 32) < wanted;
        out += taken ? 1 : 0;
        wanted -= taken ? 1 : 0;
      }
    }
  }

  void check(int32_t row, int32_t head, const std::string& name) {
    const int32_t position = position_of(row);
    const std::vector<float> absorbed = bench_.read_row(sets_[0].absorbed, row);
    const std::vector<float> rotary = bench_.read_row(sets_[0].queries, row);
    const std::span own = std::span(absorbed).subspan(size_t{1} * head * kRank, kRank);
    std::vector<float> query(own.begin(), own.end());
    for (size_t channel = 0; channel < kRotarySize; channel += 2) {
      const float* pair = &rotary[size_t{1} * head * kRotarySize + channel];
      const float* angle = &rotary_table_[size_t{1} * position * kRotarySize + channel];
      query.insert(query.end(),
                   {pair[0] * angle[0] - pair[1] * angle[1], pair[0] * angle[1] + pair[1] * angle[0]});
    }
    std::vector<int32_t> slots = earlier_slots(row);
    if (shape_.top_k > 0 && position >= shape_.top_k) {
      const int32_t* selected = &selection_[size_t{1} * row * shape_.top_k];
      slots.assign(selected, selected + shape_.top_k);
    }
    for (int32_t& slot : slots) slot %= kDistinctPages * kPageSize;
    LatentAttention op{.shape = latent_, .scale = kScale, .cache = pages_.data()};
    op.shape.heads = 1;
    const std::vector<float> actual = bench_.read_row(sets_[0].out, row);
    require_close(std::span(actual).subspan(size_t{1} * head * kRank),
                  attend_to_slots(op, DType::kBFloat16, query, slots), kTolerance, name);
  }

  TestBench& bench_;
  HeadsCase shape_;
  LatentShape latent_;
  Batch batch_;
  int32_t rows_;
  std::vector<std::byte> pages_;  // which every cache repeats
  std::vector<float> rotary_table_;
  std::vector<int32_t> selection_;
  Buffer device_table_{nullptr, nullptr};
  std::vector<Set> sets_;
};

}  // namespace

double time_latent_heads(TestBench& bench, const HeadsCase& shape, const std::string& name) {
  if (shape.queries > shape.context) fail("{} has more queries than context", name);
  return HeadsTrial(bench, shape).microseconds(name);
}

}  // namespace katydid::bench
