#include "models/families/families.h"
#include "models/families/llama_style.h"

namespace katydid {
namespace {

LlamaStyle qwen_style(const Config& config) {
  LlamaStyle style{
      .defaults = {.vocabulary = 151936, .intermediate = 22016, .positions = 32768, .key_value_heads = 32}};
  if (config.get<bool>("use_sliding_window", false)) {
    // Despite its name, max_window_layers counts the layers, at the bottom, that have no window.
    style.window = {.size = read_window_size(config),
                    .first_layer = config.get<int32_t>("max_window_layers", 28)};
  }
  return style;
}

}  // namespace

// Llama with biases on the queries, keys and values.
Decoder build_qwen2(const Config& config, const Loader& root) {
  LlamaStyle style = qwen_style(config);
  style.qkv_bias = true;
  return build_llama_style(config, root, style);
}

// Llama with a norm on each query and key head.
Decoder build_qwen3(const Config& config, const Loader& root) {
  LlamaStyle style = qwen_style(config);
  style.defaults.head_size = 128;
  style.qkv_bias = style.output_bias = config.get<bool>("attention_bias", false);
  style.query_key_norm = true;
  return build_llama_style(config, root, style);
}

}  // namespace katydid
