// Sampling without a sort: one block makes a few passes over a row of logits, which stays in L2.

#include "backends/cuda/portable/sample.h"
#include "backends/cuda/primitives.cuh"
#include "ops/sampling_math.h"

namespace katydid::cuda::portable {
namespace {

constexpr int kThreads = 1024;

// A score and its token in one integer, so that the largest is the best score with the lowest id.
using Ranked = unsigned long long;

__device__ Ranked ranked(float score, int token) {
  return Ranked{ordered_key(score)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ int token_of(Ranked entry) { return static_cast<int>(~static_cast<uint32_t>(entry)); }
__device__ float score_of(Ranked entry) { return from_ordered_key(static_cast<uint32_t>(entry >> 32)); }

struct Row {
  const float* logits;
  int vocabulary;

  // Calls visit(token, logit) for this thread's tokens, in rising order, with several loads in flight.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    constexpr int kBatch = 4;
    int token = threadIdx.x * 4;
    if (vocabulary % 4 == 0) {
      for (; token + (kBatch - 1) * 4 * kThreads < vocabulary; token += kBatch * 4 * kThreads) {
        Floats<4> quads[kBatch];
#pragma unroll
        for (int quad = 0; quad < kBatch; ++quad) {
          quads[quad] = *reinterpret_cast<const Floats<4>*>(logits + token + quad * 4 * kThreads);
        }
#pragma unroll
        for (int index = 0; index < 4 * kBatch; ++index) {
          visit(token + index / 4 * 4 * kThreads + index % 4, quads[index / 4][index % 4]);
        }
      }
    }
    for (; token < vocabulary; token += 4 * kThreads) {
      const Floats<4> quad = load_floats<4>(logits + token, vocabulary - token);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        if (token + index < vocabulary) visit(token + index, quad[index]);
      }
    }
  }

  // A NaN counts as positive infinity, so that one test finds both.
  __device__ Ranked best() const {
    float largest = -INFINITY;
    int winner = 0;
    for_each([&](int token, float logit) {
      if (!(logit <= largest)) {
        largest = fminf(logit, INFINITY);
        winner = token;
      }
    });
    return block_reduce(ranked(largest, winner), Largest{});
  }

  // The sum of exp((logit - largest) * scale) over logits that are at least `floor`.
  __device__ float mass(float largest, float scale, float floor) const {
    float sum = 0;
    for_each([&](int, float logit) { sum += logit >= floor ? __expf((logit - largest) * scale) : 0.0F; });
    return block_reduce(sum, Sum{});
  }
};

__device__ void list_top(const Row& row, int count, float normaliser, ScoredToken* top) {
  // Each thread knows its best token not yet listed, and looks again only when that one has been taken.
  Ranked own = ~Ranked{0};
  Ranked taken = own;
  for (int rank = 0; rank < count; ++rank) {
    if (own == taken) {
      own = 0;
      row.for_each([&](int token, float logit) {
        const Ranked entry = ranked(logit, token);
        if (entry < taken) own = max(own, entry);
      });
    }
    taken = block_reduce(own, Largest{});
    if (threadIdx.x == 0) top[rank] = {token_of(taken), score_of(taken) - normaliser};
  }
}

// The rank-th largest logit, found by counting one digit of the ordered keys at a time.
__device__ float logit_of_rank(const Row& row, int rank) {
  constexpr int kBins = 2 * kThreads;
  __shared__ int counts[kBins];
  __shared__ int warp_totals[32];
  __shared__ int2 found;  // the digit, and the rank within it
  uint32_t prefix = 0;
  for (int known = 0; known < 32; known += 11) {
    const int shift = max(0, 21 - known);
    const uint32_t known_mask = ~(0xFFFFFFFF >> known);
    counts[threadIdx.x] = counts[threadIdx.x + kThreads] = 0;
    __syncthreads();
    row.for_each([&](int, float logit) {
      const uint32_t key = ordered_key(logit);
      if ((key & known_mask) == prefix) atomicAdd(&counts[(key & ~known_mask) >> shift], 1);
    });
    __syncthreads();

    const int high_bin = kBins - 1 - 2 * threadIdx.x;
    const int high = counts[high_bin];
    const int both = high + counts[high_bin - 1];
    int through = warp_running_sum(both);
    if (lane_index() == 31) warp_totals[threadIdx.x / 32] = through;
    __syncthreads();
    through += warp_reduce(lane_index() < threadIdx.x / 32 ? warp_totals[lane_index()] : 0, Sum{});
    const int within = rank - (through - both);
    if (within > 0 && within <= both)
      found = within <= high ? int2{high_bin, within} : int2{high_bin - 1, within - high};
    __syncthreads();
    prefix |= static_cast<uint32_t>(found.x) << shift;
    rank = found.y;
  }
  return from_ordered_key(prefix);
}

__device__ __forceinline__ int draw(const Row& row, const SamplingRow& request, Ranked best) {
  const float largest = score_of(best);
  const float scale = 1.0F / request.temperature;
  const uint64_t key = draw_key(request);
  float floor =
      request.top_k > 0 && request.top_k < row.vocabulary ? logit_of_rank(row, request.top_k) : -INFINITY;
  const float mass_limit = request.top_p < 1 ? request.top_p * row.mass(largest, scale, floor) : 0;
  const float least = request.min_p > 0 ? logf(request.min_p) : -INFINITY;

  // Top-p needs no threshold. If the winner lies outside the nucleus then so does everything below it, and
  // the same draw among the rest is still the draw that the nucleus alone would give.
  for (;;) {
    Ranked leader = ranked(gumbel_noise(key, token_of(best)), token_of(best));
    float to_beat = score_of(leader);
    row.for_each([&](int token, float logit) {
      const float scaled = (logit - largest) * scale;
      if (logit < floor || scaled < least || scaled + kMaxGumbelNoise < to_beat) return;
      // A cheap bound, with a margin for its own error, spares nearly every token the exact logarithms.
      if (scaled - __logf(uniform_draw(key, token)) + 0.01F < to_beat) return;
      leader = max(leader, ranked(scaled + gumbel_noise(key, token), token));
      to_beat = score_of(leader);
    });
    const int winner = token_of(block_reduce(leader, Largest{}));
    if (request.top_p >= 1 || row.logits[winner] == largest) return winner;
    floor = nextafterf(row.logits[winner], INFINITY);
    if (row.mass(largest, scale, floor) < mass_limit) return winner;
  }
}

// Counts the drafts before a row as output. Those that are the same token all write the same value.
__device__ void penalise_drafts(const Row& given, const SamplingRow& request, const SamplerMemory& memory,
                                const TokenPlace* places, float* changed) {
  const auto draft = [&](int index) {
    return places[request.token_row - index].resolved(memory.last_tokens);
  };
  if (threadIdx.x >= request.drafts) return;
  const int token = draft(threadIdx.x);
  uint32_t record = memory.records[int64_t{request.slot} * given.vocabulary + token];
  for (int index = 0; index < request.drafts; ++index) record += draft(index) == token;
  if (changed[token] > -INFINITY) changed[token] = penalised_logit(given.logits[token], record, request);
}

__device__ Row apply_changes(const Row& given, const SamplingRow& request, const SamplerMemory& memory,
                             const TokenPlace* places) {
  const int64_t start = int64_t{request.slot} * given.vocabulary;
  float* changed = memory.changed_logits + int64_t{blockIdx.x} * given.vocabulary;
  const bool penalised = request.penalised();
  const uint32_t* mask =
      request.mask < 0 ? nullptr : memory.masks + int64_t{request.mask} * mask_words(given.vocabulary);
#pragma unroll 4
  for (int token = threadIdx.x; token < given.vocabulary; token += kThreads) {
    const float logit =
        penalised_logit(given.logits[token], penalised ? memory.records[start + token] : 0, request);
    // A bias is finite, so no edit below brings a masked token back.
    changed[token] = mask == nullptr || mask_allows(mask, token) ? logit : -INFINITY;
  }
  __syncthreads();
  if (penalised) penalise_drafts(given, request, memory, places, changed);
  __syncthreads();
  for (int index = threadIdx.x; index < request.edit_count; index += kThreads) {
    const LogitEdit edit = memory.edits[request.slot * kMaxLogitEdits + index];
    changed[edit.token] = edited_logit(changed[edit.token], edit, request);
  }
  __syncthreads();
  return {changed, given.vocabulary};
}

struct SampleArguments {
  Tensor logits;
  const SamplingRow* requests;
  const TokenPlace* places;
  SamplerMemory memory;
  bool masked_rows;
};

__global__ __launch_bounds__(kThreads) void sample_kernel(const __grid_constant__ SampleArguments arguments) {
  wait_for_predecessor();
  const SamplerMemory& memory = arguments.memory;
  const SamplingRow request = arguments.requests[blockIdx.x];
  if (request.slot < 0 || (request.mask >= 0) != arguments.masked_rows) return;
  const int vocabulary = arguments.logits.columns;
  const Row given{arguments.logits.as<float>() + int64_t{blockIdx.x} * vocabulary, vocabulary};

  Ranked best = given.best();
  bool usable = isfinite(score_of(best));
  float normaliser = 0;
  if (usable && request.top_logprobs >= 0) {
    normaliser = score_of(best) + logf(given.mass(score_of(best), 1.0F, -INFINITY));
    list_top(given, min(request.top_logprobs, vocabulary), normaliser,
             memory.top + blockIdx.x * kMaxTopLogprobs);
    for (int index = threadIdx.x; index < request.listed_count; index += kThreads) {
      const int listed = memory.listed_tokens[request.slot * kMaxListedTokens + index];
      memory.listed[blockIdx.x * kMaxListedTokens + index] = given.logits[listed] - normaliser;
    }
  }

  const bool drawing = request.scored_token < 0;
  int token = request.scored_token;
  if (usable && drawing) {
    Row row = given;
    if (request.changes_logits()) {
      row = apply_changes(given, request, memory, arguments.places);
      best = row.best();
      usable = score_of(best) > -INFINITY;
    }
    token = isfinite(score_of(best)) && request.temperature > 0 ? draw(row, request, best) : token_of(best);
  }

  if (threadIdx.x != 0) return;
  memory.chosen[blockIdx.x] =
      usable ? ScoredToken{token, given.logits[token] - normaliser} : ScoredToken{-1, 0};
  if (!drawing || request.tentative) return;
  memory.last_tokens[request.slot] = usable ? token : 0;
  if (usable && request.penalised()) ++memory.records[int64_t{request.slot} * vocabulary + token];
}

__global__ __launch_bounds__(kThreads) void draw_kernel(const __grid_constant__ Draws op) {
  wait_for_predecessor();
  const int index = static_cast<int>(blockIdx.x);
  const SamplingRow request{.seed = op.seed.of(index),
                            .position = op.position.of(index),
                            .temperature = op.temperature.of(index),
                            .top_k = op.top_k.of(index),
                            .top_p = op.top_p.of(index),
                            .min_p = op.min_p.of(index)};
  const Row row{op.logits + index * op.row_stride, op.vocabulary};
  const Ranked best = row.best();
  int token = -1;
  if (isfinite(score_of(best))) token = request.temperature > 0 ? draw(row, request, best) : token_of(best);
  if (threadIdx.x != 0) return;
  if (op.wide_tokens) {
    static_cast<int64_t*>(op.tokens)[index] = token;
  } else {
    static_cast<int32_t*>(op.tokens)[index] = token;
  }
}

struct RecordArguments {
  uint32_t* records;
  const int32_t* tokens;
  int count;
  bool prompt;
};

__global__ void record_kernel(const RecordArguments arguments) {
  wait_for_predecessor();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= arguments.count) return;
  uint32_t* record = arguments.records + arguments.tokens[index];
  if (arguments.prompt) {
    atomicOr(record, kSeenInPrompt);
  } else {
    atomicAdd(record, 1);
  }
}

}  // namespace

void record_tokens(const Device& device, uint32_t* records, const int32_t* tokens, int32_t count,
                   bool prompt) {
  launch(device, record_kernel, {dim3(divide_up(count, 256)), 256},
         RecordArguments{records, tokens, count, prompt});
}

void run_draws(const Device& device, const Draws& op) {
  launch(device, draw_kernel, {dim3(op.rows), kThreads}, op);
}

void run_sample(const Device& device, const Sample& op, const StepPlan& plan, const SamplerMemory& memory,
                bool masked_rows) {
  launch(device, sample_kernel, {dim3(op.logits.rows), kThreads},
         SampleArguments{op.logits, plan.sampling, plan.places, memory, masked_rows});
}

}  // namespace katydid::cuda::portable
