#include "models/families/families.h"
#include "models/families/llama_style.h"

namespace katydid {

// Llama with its projections stored fused, and RoPE that may turn only part of a head.
Decoder build_phi3(const Config& config, const Loader& root) {
  constexpr int32_t kIntermediate = 8192;
  const Extent intermediate = read_extent(config, "intermediate_size", kIntermediate);
  const auto fused_mlp = [&](const Loader& layer, int32_t /*index*/, const Extent& hidden,
                             Activation activation) {
    const Projection up = layer.linear({{"mlp.gate_up_proj", intermediate, 2}}, hidden,
                                       {.shard = Shard::kOutput, .gated = true});
    return mlp(up, activation,
               layer.linear({{"mlp.down_proj", hidden}}, intermediate, {.shard = Shard::kInput}));
  };
  return build_llama_style(config, root,
                           {.defaults = {.vocabulary = 32064,
                                         .intermediate = kIntermediate,
                                         .positions = 4096,
                                         .hidden = 3072,
                                         .epsilon = 1e-5,
                                         .rope = {.rotary_fraction = 1, .original_positions = 4096}},
                            .window = {.size = config.size("sliding_window", 0)},
                            .feed_forward = fused_mlp,
                            .fused_qkv = true});
}

}  // namespace katydid
