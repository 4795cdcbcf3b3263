#pragma once

#include "models/layers.h"

namespace katydid {

// Each declares a family's weights and wires them into a decoder. The table in declaration.cc names them.

Decoder build_bert(const Config& config, const Loader& root);
Decoder build_bert_classifier(const Config& config, const Loader& root);
Decoder build_deepseek_v2(const Config& config, const Loader& root);
Decoder build_deepseek_v3(const Config& config, const Loader& root);
Decoder build_deepseek_v32(const Config& config, const Loader& root);
Decoder build_gemma3(const Config& config, const Loader& root);
Decoder build_glm_moe_dsa(const Config& config, const Loader& root);
Decoder build_gpt2(const Config& config, const Loader& root);
Decoder build_gpt_oss(const Config& config, const Loader& root);
Decoder build_llama(const Config& config, const Loader& root);
Decoder build_mistral(const Config& config, const Loader& root);
Decoder build_mixtral(const Config& config, const Loader& root);
Decoder build_phi3(const Config& config, const Loader& root);
Decoder build_qwen2(const Config& config, const Loader& root);
Decoder build_qwen2_moe(const Config& config, const Loader& root);
Decoder build_qwen3(const Config& config, const Loader& root);
Decoder build_qwen3_moe(const Config& config, const Loader& root);
Decoder build_qwen3_next(const Config& config, const Loader& root);
Decoder build_qwen3_5(const Config& config, const Loader& root);
Decoder build_qwen3_5_moe(const Config& config, const Loader& root);

}  // namespace katydid
