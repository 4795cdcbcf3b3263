// Where results are repeatable, a token's attention has the same bits however its sequence was cut into
// steps.

#include <algorithm>
#include <numeric>

#include "tests/backends/conformance.h"

namespace katydid::testing {
namespace {

constexpr int32_t kLength = 420;

std::vector<BackendChoice> repeatable_backends() {
  std::vector<BackendChoice> choices = cpu_backends();
  choices.push_back({.name = "cuda_repeatable", .cuda = CudaOptions{.deterministic = true}});
  choices.push_back({.name = "cuda_portable_repeatable",
                     .cuda = CudaOptions{.portable_only = true, .deterministic = true}});
  return choices;
}

class AttentionCuts : public Conformance {
 protected:
  // The steps take their sizes from `cuts` in turn.
  std::vector<float> outputs(const AttentionShape& shape, int32_t page_size, int32_t window,
                             const std::vector<int32_t>& cuts) {
    backend_->reserve({kLength, 1, 1, kLength, page_size, 64, {shape}});
    Rig rig(*backend_);
    const std::vector<int32_t> pages = shuffled_indices(divide_up(kLength, page_size), cuts.front());
    const Matrix qkv =
        random_matrix(kLength, (shape.query_heads + 2 * shape.key_value_heads) * shape.head_size, 1);
    Attention op{.shape = shape,
                 .rotary_table = rig.vector(random_rotary_table(kLength, shape.head_size)),
                 .rotary_size = shape.head_size,
                 .scale = 0.4F,
                 .window = window,
                 .cache = rig.poisoned(shape.cache_bytes_per_token() * pages.size() * page_size),
                 .sinks = rig.vector(random_matrix(1, shape.query_heads, 2))};
    std::vector<float> all;
    for (int32_t past = 0, step = 0; past < kLength; ++step) {
      std::vector<int32_t> rows(std::min(cuts[step % cuts.size()], kLength - past));
      std::iota(rows.begin(), rows.end(), past);
      Batch batch;
      add_sequence(batch, past, std::vector<int32_t>(rows.size()), pages, page_size);
      Rig tensors(*backend_);
      op.qkv = tensors.input_rows(qkv, rows);
      op.out = tensors.output(op.qkv.rows, shape.query_heads * shape.head_size);
      tensors.run(batch, op);
      const Matrix out = tensors.read(op.out);
      all.insert(all.end(), out.values.begin(), out.values.end());
      past += op.qkv.rows;
    }
    return all;
  }
};
KATYDID_ON_BACKENDS(AttentionCuts, repeatable_backends());

TEST_P(AttentionCuts, ChangeNoBit) {
  for (const bool float8_cache : {false, true}) {
    for (const auto& [size, page_size, window] :
         {std::tuple(128, 64, 0), std::tuple(64, 16, 150), std::tuple(256, 256, 0)}) {
      SCOPED_TRACE(formatted("heads of {}, FP8 cache {}", size, float8_cache));
      const AttentionShape shape{3, 1, size, float8_cache};
      const std::vector<float> whole = outputs(shape, page_size, window, {kLength});
      for (const std::vector<int32_t>& cuts : {std::vector{1}, std::vector{101, 1, 5, 64}}) {
        EXPECT_TRUE(outputs(shape, page_size, window, cuts) == whole) << "first cut " << cuts.front();
      }
    }
  }
}

}  // namespace
}  // namespace katydid::testing
