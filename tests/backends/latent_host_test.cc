// What the host promises of LatentAttention beyond conformance.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "backends/cpu/top_k.h"
#include "ops/reference/reference_latent.h"
#include "tests/backends/arrangement.h"
#include "tests/backends/conformance.h"
#include "tests/backends/latent_layer.h"
#include "tests/support/errors.h"

namespace katydid::testing {
namespace {

using ::testing::ElementsAre;

// A layer's memory for one step.
void give_step(Rig& rig, const Matrix& projected, const Matrix& index_input, LatentAttention& op) {
  op.projected = rig.input(projected);
  op.indexer.input = rig.input(index_input);
  op.selection = rig.output(projected.rows, op.shape.top_k).as<int32_t>();
  op.out = rig.output(projected.rows, op.shape.heads * op.value_up->rows);
  op.scratch = rig.poisoned(rig.backend().scratch_bytes(op));
}

// The output of every token of one sequence, which is long enough for its keys to be cut into segments.
Matrix outputs_under(const Arrangement& arrangement, CpuOptions options, const LatentCase& test) {
  constexpr int32_t kLength = 520;
  options.threads = arrangement.threads;
  const std::unique_ptr<Backend> backend = make_cpu_backend(options);
  const int32_t sequences = arrangement.batch_mates + 1;
  const int32_t page_size = arrangement.page_size;
  backend->reserve({kLength + sequences, sequences, sequences, kLength, page_size, 64, {}, test.shape});
  Rig layer(*backend);
  LatentAttention op = make_latent_layer(layer, test, kLength);
  const int64_t pages_each = divide_up(kLength, page_size);
  const std::vector<int32_t> pages =
      shuffled_indices(static_cast<int32_t>(sequences * pages_each), page_size);
  op.cache = layer.poisoned(pages.size() * page_size * test.shape.cache_bytes_per_token());
  op.indexer.cache = layer.poisoned(pages.size() * page_size * test.shape.index_bytes_per_token());
  const Matrix projected = random_projected(test, kLength, 1);
  const Matrix index_input = random_index_input(test, kLength, 1);

  Matrix outputs{kLength, test.shape.heads * test.value_size, {}};
  std::vector<int32_t> past(sequences);
  for (size_t step = 0; past[0] < kLength; ++step) {
    Batch batch;
    std::vector<int32_t> sources;
    std::vector<int32_t> own_rows;
    for (const int32_t sequence : shuffled_indices(sequences, step)) {
      const int32_t chunk = arrangement.chunks[step % arrangement.chunks.size()];
      const int32_t count = sequence > 0 ? 1 : std::min(chunk, kLength - past[0]);
      const auto table = pages.begin() + sequence * pages_each;
      add_sequence(batch, past[sequence], std::vector<int32_t>(count), {table, table + pages_each},
                   page_size);
      for (int32_t i = 0; i < count; ++i) {
        if (sequence == 0) own_rows.push_back(static_cast<int32_t>(sources.size()));
        sources.push_back((past[sequence]++ + 31 * sequence) % kLength);
      }
    }
    Rig rig(*backend);
    give_step(rig, select_rows(projected, sources), select_rows(index_input, sources), op);
    rig.run(batch, op);
    const Matrix rows = select_rows(rig.read(op.out), own_rows);
    outputs.values.insert(outputs.values.end(), rows.values.begin(), rows.values.end());
  }
  return outputs;
}

LatentCase small_case(const LatentShape& shape) {
  return {.shape = shape, .key_size = 16, .value_size = 32, .query_rank = 40, .hidden = 24};
}

using CpuLatent = BackendTest;
KATYDID_ON_BACKENDS(CpuLatent, cpu_backends());

TEST_P(CpuLatent, OutputsAreTheSameHoweverTheWorkIsArranged) {
  for (const LatentShape& shape : {LatentShape{19, 32, 16, false, 250, 19, 32}, LatentShape{3, 48, 16},
                                   LatentShape{2, 512, 32, true, 20, 2, 64}}) {
    const Matrix whole = outputs_under({.chunks = {520}}, *GetParam().cpu, small_case(shape));
    for (const Arrangement& arrangement : std::vector<Arrangement>{
             {.name = "token by token", .page_size = 1, .chunks = {1}},
             {.name = "uneven chunks on many threads", .threads = 7, .chunks = {2, 127, 1, 5, 13, 1, 31}},
             {.name = "among others",
              .threads = 3,
              .page_size = 64,
              .chunks = {1, 50, 7},
              .batch_mates = 15}}) {
      EXPECT_TRUE(agrees(outputs_under(arrangement, *GetParam().cpu, small_case(shape)), whole))
          << arrangement.name << ", " << shape.heads << " heads";
    }
  }
}

TEST_P(CpuLatent, ANanInTheFloat8CacheIsNotLost) {
  const LatentCase test = small_case({1, 512, 16, true});
  const std::unique_ptr<Backend> backend = GetParam().make();
  backend->reserve(latent_capacity(test, {{{1, 1}}}));
  Rig rig(*backend);
  LatentScene scene(test, {{1, 1}}, DType::kFloat16, 2, 1);
  scene.state.cache[scene.slots[0][0] * test.shape.cache_bytes_per_token() + 77] = narrow_to_float8(NAN);
  LatentAttention op = make_latent_layer(rig, test, 2);
  op.cache = scene.state.cache.data();
  give_step(rig, scene.projected, scene.index_input, op);
  rig.run(scene.batch, op);
  EXPECT_THAT(rig.read(op.out).values, ::testing::Each(::testing::IsNan()));
}

TEST(LatentSelection, RanksEveryKindOfNumber) {
  const std::vector<float> scores = {NAN, -0.0F, -INFINITY, 1e-45F,       0,       INFINITY,
                                     -1,  -NAN,  1,         1 + 0x1p-23F, -1e-45F, 1};
  const std::vector<int32_t> ranking = {5, 9, 8, 11, 3, 1, 4, 10, 6, 2, 0, 7};
  for (int32_t top_k = 1; top_k <= std::ssize(scores); ++top_k) {
    std::vector<int32_t> expected(ranking.begin(), ranking.begin() + top_k);
    std::ranges::sort(expected);
    std::vector<int32_t> selected(top_k);
    select_best(scores, selected);
    EXPECT_EQ(selected, expected);
    EXPECT_EQ(best_positions(scores, top_k), expected);
  }
}

// Other tests reach the caches through the reference's functions. This holds those to the published layouts.
TEST(LatentCaches, HaveThePublishedLayouts) {
  const LatentShape shape{1, 512, 64, true, 2048, 64, 128};
  std::vector<float> entry(576);
  entry[0] = 448;
  entry[511] = -896;
  entry[575] = 1;
  std::vector<uint8_t> cache(size_t{2} * 656);
  store_latent_entry(shape, DType::kFloat16, entry, cache.data(), 1);
  EXPECT_THAT((std::vector{cache[656], cache[656 + 511]}), ElementsAre(0x7E, 0xFE));
  EXPECT_FLOAT_EQ(load_element(&cache[656 + 512], DType::kFloat32, 0), 1);
  EXPECT_FLOAT_EQ(load_element(&cache[656 + 512], DType::kFloat32, 3), 2);
  EXPECT_EQ(load_element(&cache[656 + 528], DType::kBFloat16, 63), 1);

  std::vector<float> key(128);
  key[127] = 449 * 1.01F;
  constexpr size_t kPageBytes = size_t{64} * 132;
  std::vector<uint8_t> index_cache(2 * kPageBytes);
  store_index_key(shape, to_index_vector(key), index_cache.data(), 64, 64 + 2);
  EXPECT_EQ(widen_float8(index_cache[kPageBytes + 383]), 224);
  EXPECT_EQ(load_element(&index_cache[kPageBytes + 8192], DType::kFloat32, 2), 2);
}

TEST(LatentChecks, RefuseAShapeAndNameItsFault) {
  const std::vector<std::pair<LatentShape, const char*>> faults = {
      {{0, 512, 64}, "heads, not 0"},
      {{8, 520, 64}, "rank of the cached latent"},
      {{8, 1024, 64}, "to 512, not 1024"},
      {{8, 512, 0}, "rotary size"},
      {{8, 256, 64, true}, "FP8 cache"},
      {{8, 512, 64, false, -1}, "select -1"},
      {{8, 512, 64, false, 8, 65, 128}, "64 heads, not 65"},
      {{8, 512, 64, false, 8, 64, 96}, "power of two"},
      {{8, 512, 64, false, 8, 64, 32}, "not 32"}};
  const std::unique_ptr<Backend> backend = make_cpu_backend({.threads = 1});
  Capacity capacity = plain_capacity(1);
  for (const auto& fault : faults) {
    capacity.latent_shape = fault.first;
    EXPECT_FAILS_WITH(backend->reserve(capacity), fault.second);
  }
}

TEST(LatentChecks, RefuseAnOpThatBreaksItsContract) {
  const LatentCase test = small_case({3, 48, 16, false, 4, 2, 16});
  const std::unique_ptr<Backend> backend = make_cpu_backend({.threads = 1});
  backend->reserve(latent_capacity(test, {{{0, 2}}}));
  Rig rig(*backend);
  LatentScene scene(test, {{0, 2}}, DType::kFloat16, 2, 1);
  LatentAttention sound = make_latent_layer(rig, test, 2);
  sound.cache = scene.state.cache.data();
  sound.indexer.cache = scene.state.index_cache.data();
  give_step(rig, scene.projected, scene.index_input, sound);
  const std::vector<std::pair<const char*, std::function<void(LatentAttention&)>>> faults = {
      {"2 x 103", [](LatentAttention& op) { --op.projected.columns; }},
      {"2 x 95", [](LatentAttention& op) { --op.out.columns; }},
      {"key_up", [](LatentAttention& op) { op.key_up = op.value_up; }},
      {"query_up", [](LatentAttention& op) { op.query_up = op.indexer.query; }},
      {"indexer.query", [](LatentAttention& op) { op.indexer.query = op.query_up; }},
      {"indexer.cache", [](LatentAttention& op) { op.indexer.cache = nullptr; }},
      {"selection", [](LatentAttention& op) { op.selection = nullptr; }},
      {"latent_shape", [](LatentAttention& op) { ++op.shape.top_k; }}};
  for (const auto& fault : faults) {
    LatentAttention op = sound;
    fault.second(op);
    EXPECT_FAILS_WITH(rig.run(scene.batch, op), fault.first);
  }
  EXPECT_NO_THROW(rig.run(scene.batch, sound));
}

}  // namespace
}  // namespace katydid::testing
