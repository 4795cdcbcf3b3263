#include "models/families/families.h"
#include "models/families/llama_style.h"

namespace katydid {

Decoder build_llama(const Config& config, const Loader& root) {
  const bool attention_bias = config.get<bool>("attention_bias", false);
  return build_llama_style(config, root,
                           {.defaults = {.vocabulary = 32000, .intermediate = 11008, .positions = 2048},
                            .qkv_bias = attention_bias,
                            .output_bias = attention_bias,
                            .mlp_bias = config.get<bool>("mlp_bias", false)});
}

}  // namespace katydid
