// Stands in for the library in a build without CUDA.

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/library/library.h"
#include "base/error.h"

namespace katydid::cuda::library {
namespace {

[[noreturn]] void refuse() { fail("cannot use a GPU: {}", cuda_obstacle().value_or("")); }

}  // namespace

void quantize(Caller& /*caller*/, const Argument& /*input*/, const Operand& /*out*/,
              bool /*power_of_two_scales*/) {
  refuse();
}
void multiply(Caller& /*caller*/, const Product& /*op*/) { refuse(); }
void mix_experts(Caller& /*caller*/, const Mixture& /*op*/) { refuse(); }
void attend(Caller& /*caller*/, const PagedAttention& /*op*/) { refuse(); }
void attend_to_latents(Caller& /*caller*/, const LatentQueries& /*op*/, const PagedBatch& /*batch*/) {
  refuse();
}
void attend_to_chosen_latents(Caller& /*caller*/, const LatentQueries& /*op*/, const Argument& /*indices*/) {
  refuse();
}
void score_keys(Caller& /*caller*/, const IndexQueries& /*op*/) { refuse(); }
void choose_keys(Caller& /*caller*/, const KeyChoice& /*op*/) { refuse(); }
void sample(Caller& /*caller*/, const Sampling& /*op*/) { refuse(); }

}  // namespace katydid::cuda::library
