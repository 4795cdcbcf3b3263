#include "models/families/families.h"
#include "models/families/llama_style.h"

namespace katydid {

// Llama with a sliding window.
Decoder build_mistral(const Config& config, const Loader& root) {
  return build_llama_style(
      config, root,
      {.defaults = {.vocabulary = 32000, .intermediate = 14336, .positions = 131072, .key_value_heads = 8},
       .window = {.size = read_window_size(config)}});
}

}  // namespace katydid
