// Times the indexer's scores and its selection, each by itself.

#include "bench/gpu/index_scores.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "backends/cuda/indexer.h"
#include "base/error.h"
#include "base/random.h"
#include "ops/reference/reference_latent.h"

namespace katydid::bench {
namespace {

constexpr int32_t kPageSize = 64;
constexpr int32_t kIndexSize = 128;
constexpr int32_t kTopK = 2048;
// FP8 tensor cores keep about 14 bits of a sum, and a score's terms partly cancel.
constexpr double kScoreTolerance = 0x1p-9;
// Distinct pages in a cache, which repeat to fill it. Prime, so that no stride of pages meets the same ones.
constexpr size_t kStockPages = 251;

Capacity capacity_of(const IndexCase& shape, const std::string& name) {
  if (shape.batch < 1 || shape.context <= kTopK || shape.heads < 1 || shape.heads > kMaxIndexHeads)
    fail("{} needs a batch, a context over {}, and 1 to {} heads", name, kTopK, kMaxIndexHeads);
  return {.tokens = shape.batch,
          .slots = shape.batch,
          .context = shape.context,
          .page_size = kPageSize,
          .latent_shape = LatentShape{.top_k = kTopK, .index_heads = shape.heads, .index_size = kIndexSize}};
}

IndexVector random_vector(uint64_t seed) {
  std::vector<float> values(kIndexSize);
  for (size_t index = 0; index < values.size(); ++index) {
    for (size_t draw = 0; draw < 3; ++draw) values[index] += random_signed(seed, 3 * index + draw);
  }
  return to_index_vector(values);
}

// A planned decode step, and sets of data for it that have the same contents at different addresses.
class IndexTrial {
 public:
  IndexTrial(TestBench& bench, const IndexCase& shape, const std::string& name, bool cold)
      : bench_(bench),
        capacity_(capacity_of(shape, name)),
        steps_(bench.device(), capacity_),
        runner_(bench.device(), capacity_),
        selection_(bench.output(DType::kFloat32, shape.batch, kTopK)) {
    const int32_t pages = divide_up(shape.context, kPageSize);
    for (int32_t row = 0; row < shape.batch; ++row)
      batch_.sequences.push_back({shape.context - 1, 1, row * pages});
    batch_.tokens.resize(shape.batch);
    batch_.pages.resize(size_t{1} * shape.batch * pages);
    std::iota(batch_.pages.begin(), batch_.pages.end(), 0);
    std::shuffle(batch_.pages.begin(), batch_.pages.end(), std::mt19937(pages));
    step_ = steps_.plan(batch_, {shape.batch, 0});
    runner_.plan(batch_, step_.shape);
    op_.shape = *capacity_.latent_shape;
    op_.projected.rows = shape.batch;
    op_.selection = selection_.as<int32_t>();
    fill_cache();
    fill_sets(cold ? TestBench::sets_for(cache_.size()) : 1);
  }

  int32_t sets() const { return static_cast<int32_t>(sets_.size()); }

  void score(int32_t call) const {
    const Set& set = sets_[call % sets_.size()];
    LatentAttention op = op_;
    op.indexer.cache = set.cache.get();
    runner_.score(op, step_, set.scratch.get(), wave());
  }

  void choose() const { runner_.choose(op_, step_, wave()); }

  // The last sequence, the first and one between, each at its last keys and at a sample of the others.
  void check_scores(const std::string& name) const {
    for (const int32_t row : {capacity_.tokens - 1, 0, capacity_.tokens / 2}) {
      const std::vector<float> scores = scores_of(row);
      const std::vector<int32_t> slots = slots_of_row(row);
      std::vector<float> actual;
      std::vector<int32_t> sampled;
      for (int32_t sample = 0; sample < 1024; ++sample) {
        const size_t position =
            sample < 64 ? slots.size() - 1 - sample : random_bits(row, sample) % slots.size();
        actual.push_back(scores[position]);
        sampled.push_back(slots[position]);
      }
      require_close(actual, index_scores(op_.shape, queries_[row], cache_.data(), kPageSize, sampled),
                    kScoreTolerance, name);
    }
  }

  void check_selection(const std::string& name) const {
    for (const int32_t row : {capacity_.tokens - 1, 0, capacity_.tokens / 2}) {
      const std::vector<int32_t> slots = slots_of_row(row);
      std::vector<int32_t> expected = best_positions(scores_of(row), kTopK);
      for (int32_t& position : expected) position = slots[position];
      if (download(op_.selection + int64_t{row} * kTopK, kTopK) != expected)
        fail("{} is wrong: sequence {} did not select its best keys", name, row);
    }
  }

 private:
  struct Set {
    Buffer cache;
    Buffer scratch;
  };

  const cuda::IndexWave& wave() const { return runner_.waves().front(); }

  void fill_cache() {
    const size_t page_bytes = kPageSize * op_.shape.index_bytes_per_token();
    cache_.resize(batch_.pages.size() * page_bytes);
    const size_t stock = std::min(kStockPages, batch_.pages.size());
    for (size_t slot = 0; slot < stock * kPageSize; ++slot) {
      const IndexVector key = random_vector(random_bits(1, slot));
      store_index_key(op_.shape, key, cache_.data(), kPageSize, static_cast<int64_t>(slot));
    }
    for (size_t page = stock; page < batch_.pages.size(); ++page) {
      std::byte* copy = &cache_[page * page_bytes];
      std::copy_n(&cache_[page % stock * page_bytes], page_bytes, copy);
      // Scales of their own keep the copies from tying.
      std::byte* scales = copy + ptrdiff_t{kPageSize} * kIndexSize;
      for (int32_t key = 0; key < kPageSize; ++key) {
        store_element(scales, DType::kFloat32, key,
                      load_element(scales, DType::kFloat32, key) * (1 + random_signed(page, key) / 4));
      }
    }
  }

  void fill_sets(int32_t count) {
    std::vector<uint8_t> bits;
    std::vector<float> weights;
    queries_.resize(capacity_.tokens);
    for (IndexQueries& queries : queries_) {
      for (int32_t head = 0; head < op_.shape.index_heads; ++head) {
        const IndexVector& query = queries.heads.emplace_back(random_vector(random_bits(2, weights.size())));
        const float weight = queries.weights.emplace_back(random_signed(3, weights.size()));
        bits.insert(bits.end(), query.bits.begin(), query.bits.end());
        weights.push_back(weight * query.scale /
                          std::sqrt(static_cast<float>(kIndexSize * op_.shape.index_heads)));
      }
    }
    while (sets() < count) {
      const Set& set = sets_.emplace_back(Set{cuda::allocate_device(cache_.size()),
                                              cuda::allocate_device(cuda::IndexRunner::scratch_bytes(op_))});
      const cuda::PreparedQueries queries = cuda::IndexRunner::queries_in(op_, set.scratch.get());
      bench_.device().copy(set.cache.get(), cache_.data(), cache_.size());
      bench_.device().copy(queries.values, bits.data(), bits.size());
      bench_.device().copy(queries.weights, weights.data(), weights.size() * sizeof(float));
    }
  }

  template <typename Element>
  std::vector<Element> download(const Element* source, size_t count) const {
    std::vector<Element> elements(count);
    bench_.device().copy(elements.data(), source, count * sizeof(Element));
    bench_.device().synchronize();
    return elements;
  }

  std::vector<float> scores_of(int32_t row) const {
    const cuda::IndexRow place = download(wave().rows + row, 1)[0];
    return download(wave().scores + int64_t{place.score_tile} * cuda::kIndexTileKeys, place.keys);
  }

  std::vector<int32_t> slots_of_row(int32_t row) const {
    return slots_of(&batch_.pages[batch_.sequences[row].first_page], kPageSize, capacity_.context);
  }

  TestBench& bench_;
  Capacity capacity_;
  cuda::StepPlanner steps_;
  cuda::IndexRunner runner_;
  OwnedTensor selection_;
  Batch batch_;
  cuda::StepPlan step_;
  LatentAttention op_;
  std::vector<std::byte> cache_;
  std::vector<IndexQueries> queries_;
  std::vector<Set> sets_;
};

}  // namespace

double time_index_scores(TestBench& bench, const IndexCase& shape, const std::string& name) {
  const IndexTrial trial(bench, shape, name, true);
  const double time = bench.microseconds(trial.sets(), [&](int32_t call) { trial.score(call); });
  trial.check_scores(name);
  return time;
}

// On one set of scores, which stays in L2 as it does between the two kernels of a step.
double time_index_top_k(TestBench& bench, const IndexCase& shape, const std::string& name) {
  constexpr int32_t kCalls = 32;
  const IndexTrial trial(bench, shape, name, false);
  trial.score(0);
  const double time = bench.microseconds(kCalls, [&](int32_t /*call*/) { trial.choose(); });
  trial.check_scores(name);
  trial.check_selection(name);
  return time;
}

}  // namespace katydid::bench
