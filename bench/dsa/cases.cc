#include "bench/dsa/cases.h"

#include <algorithm>

#include "base/error.h"
#include "base/random.h"

namespace katydid::bench {
namespace {

constexpr DsaModel kModels[] = {
    {"deepseek-ai/DeepSeek-V3.2", "DeepseekV32ForCausalLM", 128, 163840,
     R"("hidden_size": 7168, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "index_n_heads": 64, "index_head_dim": 128,
        "index_topk": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10000,
        "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                         "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0})"},
    {"zai-org/GLM-5", "GlmMoeDsaForCausalLM", 64, 202752,
     R"("hidden_size": 6144, "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64, "v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128,
        "index_topk": 2048, "rms_norm_eps": 1e-5, "rope_theta": 1000000, "indexer_rope_interleave": true)"}};

constexpr int32_t kMostSequences = 8192;
constexpr int64_t kMostCachedTokens = int64_t{1} << 28;

std::string_view without_owner(std::string_view repository) {
  return repository.substr(repository.rfind('/') + 1);
}

const DsaModel& read_model(const Baseline& table, const Baseline::Row& row) {
  std::string_view name = without_owner(table.text(row, "model"));
  if (name.ends_with("-FP8")) name.remove_suffix(4);
  for (const DsaModel& model : kModels) {
    if (name == without_owner(model.repository)) return model;
  }
  table.refuse(row, formatted("model must be DeepSeek-V3.2 or GLM-5, not '{}'", table.text(row, "model")));
}

// The older tables call BF16 float16.
bool read_is_float8(const Baseline& table, const Baseline::Row& row, std::string_view column,
                    std::string_view float8) {
  const std::string& type = table.text(row, column);
  if (type != float8 && type != "bfloat16" && type != "float16")
    table.refuse(row, formatted("{} must be bfloat16, float16 or {}, not '{}'", column, float8, type));
  return type == float8;
}

void add_grid_rows(const DsaLayer& layer, std::vector<DsaCase>& grid) {
  for (int32_t batch = 1; batch <= 1024; batch *= 2) {
    for (int32_t step = 1; step <= 16384; step = std::max(4, 2 * step)) {
      if (batch * step <= 262144 && (step < 8192 || batch <= 16)) grid.push_back({layer, batch, step});
    }
  }
}

}  // namespace

std::string DsaCase::name() const {
  return formatted("{} gemm={} kv={} heads={} batch={} step={}{}", without_owner(layer.model->repository),
                   layer.float8_weights ? "fp8" : "bf16", layer.float8_cache ? "fp8" : "bf16", layer.heads,
                   batch, past_tokens, new_tokens > 1 ? formatted(" isl={}", new_tokens) : "");
}

std::vector<DsaCase> decode_grid() {
  std::vector<DsaCase> grid;
  for (const DsaModel& model : kModels) {
    for (const bool float8_weights : {false, true}) {
      for (const bool float8_cache : {false, true}) {
        for (int32_t heads = model.heads; heads >= 8; heads /= 2)
          add_grid_rows({&model, float8_weights, float8_cache, heads}, grid);
      }
    }
  }
  return grid;
}

DsaCase read_dsa_case(const Baseline& table, const Baseline::Row& row) {
  const DsaModel& model = read_model(table, row);
  const DsaCase read{
      .layer = {&model, read_is_float8(table, row, "gemm_type", "fp8_block"),
                read_is_float8(table, row, "kv_cache_dtype", "fp8"), table.count(row, "num_heads")},
      .batch = table.count(row, "batch_size"),
      .past_tokens = table.text(row, "step") == "0" ? 0 : table.count(row, "step"),
      .new_tokens = table.has_column("isl") ? table.count(row, "isl") : 1};
  const int64_t length = int64_t{read.past_tokens} + read.new_tokens;
  if (read.layer.heads > model.heads)
    table.refuse(row, formatted("num_heads must be at most {}", model.heads));
  if (read.batch > kMostSequences)
    table.refuse(row, formatted("batch_size must be at most {}", kMostSequences));
  if (length > model.context)
    table.refuse(row, formatted("a sequence of {} tokens is beyond the model's {}", length, model.context));
  if (length * read.batch > kMostCachedTokens) table.refuse(row, "no GPU has room for so many tokens");
  return read;
}

std::vector<size_t> choose_cases(const std::vector<DsaCase>& cases, std::string_view filter,
                                 std::optional<int32_t> sample) {
  std::vector<size_t> chosen;
  for (size_t index = 0; index < cases.size(); ++index) {
    if (matches_filter(cases[index].name(), filter)) chosen.push_back(index);
  }
  if (chosen.empty()) fail("no row matches --filter; they have names like \"{}\"", cases.at(0).name());
  if (sample && *sample < std::ssize(chosen)) {
    std::ranges::sort(chosen, {}, [](size_t index) { return random_bits(9, index); });
    chosen.resize(*sample);
    std::ranges::sort(chosen);
  }
  return chosen;
}

std::vector<std::string> decode_header() {
  return {"framework",    "version",   "device",         "op_name",   "kernel_source", "model",
          "architecture", "mla_dtype", "kv_cache_dtype", "gemm_type", "num_heads",     "batch_size",
          "isl",          "tp_size",   "step",           "latency"};
}

std::vector<std::string> decode_cells(const DsaCase& timed, const std::string& device, double milliseconds) {
  const DsaLayer& layer = timed.layer;
  return {"Katydid",
          KATYDID_VERSION,
          device,
          "dsa_generation_module",
          "katydid",
          std::string(layer.model->repository),
          std::string(layer.model->architecture),
          "float16",
          layer.float8_cache ? "fp8" : "float16",
          layer.float8_weights ? "fp8_block" : "float16",
          std::to_string(layer.heads),
          std::to_string(timed.batch),
          "1",
          "1",
          std::to_string(timed.past_tokens),
          formatted("{:.5f}", milliseconds)};
}

}  // namespace katydid::bench
