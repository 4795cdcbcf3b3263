#include "engine/loaded_model.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <utility>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/peak_rate.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/config.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/hub.h"
#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"
#include "engine/speculation/model_drafter.h"
#include "engine/speculation/ngram_drafter.h"
#include "engine/speculation/settings.h"

namespace katydid {
namespace {

std::unique_ptr<Backend> choose_backend(const EngineOptions& options) {
  if (options.device != Device::kCpu) {
    const std::optional<std::string> obstacle = cuda_obstacle(options.gpu_index);
    if (!obstacle) {
      CudaOptions cuda{.device_index = options.gpu_index, .deterministic = options.deterministic};
      cuda.max_graph_batch = options.max_graph_batch.value_or(cuda.max_graph_batch);
      return make_cuda_backend(cuda);
    }
    // Whoever names a GPU does not want the CPU instead.
    if (options.device == Device::kCuda || options.gpu_index != 0) {
      fail("cannot use --device cuda (GPU {}): {}", options.gpu_index, *obstacle);
    }
    log_message(LogLevel::kInfo, "using the CPU: {}", *obstacle);
  }
  return make_cpu_backend({.threads = options.threads.value_or(0)});
}

// Dummy weights need only config.json.
bool wants_tokenizer(const EngineOptions& options, const std::filesystem::path& model_folder) {
  if (options.skip_tokenizer) return false;
  return options.load_format != LoadFormat::kDummy || !options.tokenizer_path.empty() ||
         !options.chat_template.empty() || std::filesystem::exists(model_folder / "tokenizer.json");
}

std::filesystem::path text_folder(const EngineOptions& options, const std::filesystem::path& model_folder) {
  if (options.tokenizer_path.empty() || options.tokenizer_path == options.model) return model_folder;
  return resolve_checkpoint(
      {.model = options.tokenizer_path, .weights = false, .download_dir = options.download_dir});
}

double token_seconds(const ModelFacts& facts, const PeakRate& rate) {
  if (rate.bfloat16 == 0) return 0;
  return static_cast<double>(facts.active_weights - facts.active_float8_weights) / rate.bfloat16 +
         static_cast<double>(facts.active_float8_weights) / rate.float8;
}

MemorySituation situation_before_loading(const EngineOptions& options, const Model& model, Backend& backend) {
  const MemoryInfo memory = backend.memory();
  return {
      .on_gpu = backend.is_gpu(),
      .total_bytes = memory.total_bytes,
      .usable_bytes = memory.free_bytes,
      .weight_bytes = model.weight_bytes(choose_context_length(options, model.facts())),
      .token_seconds = backend.is_gpu() ? token_seconds(model.facts(), cuda_peak_rate(options.gpu_index)) : 0,
      .activation_bytes = [&](const Capacity& capacity) { return model.activation_bytes(capacity, backend); },
      .scratch_bytes = [&](const Capacity& capacity) { return backend.scratch_bytes(capacity); },
  };
}

Quantization quantization_for(const EngineOptions& options, const Config& config,
                              const std::filesystem::path& folder) {
  Quantization quantization = read_quantization(config, folder, options.quantization);
  quantization.float8_cache = options.kv_cache_type == CacheType::kFloat8;
  return quantization;
}

void build_model(const EngineOptions& options, const std::filesystem::path& folder,
                 std::optional<Model>& model, const DraftSource* draft = nullptr) {
  const Config config = read_model_config(folder, options.json_model_override_args);
  PoolingSettings pooling = read_pooling_settings(folder);
  pooling.wanted = pooling.wanted || options.is_embedding;
  model.emplace(config, quantization_for(options, config, folder), pooling, draft);
  if (options.truncate_inputs && model->facts().task == Task::kGenerate) {
    fail("--allow-auto-truncate is not supported for a model that generates");
  }
}

void check_determinism(const EngineOptions& options, const ModelFacts& facts, const Backend& backend) {
  if (!options.deterministic || !backend.is_gpu() || !facts.latent_shape) return;
  fail(
      "--enable-deterministic-inference is not supported on a GPU for {}, whose latent attention divides its "
      "sums differently for different batches; --device cpu is always deterministic",
      facts.architecture);
}

// Throws unless the model that a folder's config describes is supported and fits.
void check_can_run(const EngineOptions& options, const std::filesystem::path& folder,
                   const DraftSource& draft, Backend& backend) {
  std::optional<Model> model;
  build_model(options, folder, model, &draft);
  check_determinism(options, model->facts(), backend);
  plan_memory(options, model->facts(), situation_before_loading(options, *model, backend));
}

// Empty if the draft has no checkpoint of its own.
std::filesystem::path resolve_draft(const EngineOptions& options, bool weights) {
  if (options.draft_model.empty() || options.speculation == Speculation::kNextN) return {};
  return resolve_checkpoint({.model = options.draft_model,
                             .revision = options.draft_revision,
                             .weights = weights,
                             .download_dir = options.download_dir});
}

std::unique_ptr<Drafter> make_drafter(const LoadedModel& loaded) {
  const Capacity& capacity = loaded.plan.capacity;
  if (const std::optional<DraftFacts>& draft = loaded.model->facts().draft)
    return make_model_drafter(*draft, capacity, *loaded.backend, loaded.forward);
  return capacity.draft_tokens > 0 ? make_ngram_drafter(capacity.slots) : nullptr;
}

void load_weights(const EngineOptions& options, const std::filesystem::path& folder, LoadedModel& loaded) {
  Backend& backend = *loaded.backend;
  Model& model = *loaded.model;
  const int32_t context = choose_context_length(options, model.facts());
  MemorySituation situation = situation_before_loading(options, model, backend);

  std::optional<Safetensors> tensors;
  if (options.load_format == LoadFormat::kSafetensors) tensors.emplace(folder);
  // A plan that cannot work should not cost the wait for the weights.
  plan_memory(options, model.facts(), situation);
  std::optional<Safetensors> draft_tensors;
  if (const std::filesystem::path draft = tensors ? resolve_draft(options, true) : ""; !draft.empty())
    draft_tensors.emplace(draft);
  model.load(tensors ? &*tensors : nullptr, backend, context, draft_tensors ? &*draft_tensors : nullptr);

  // Padding and the allocator's rounding are only known now.
  situation.weight_bytes = model.weight_bytes(context);
  situation.usable_bytes = backend.memory().free_bytes + situation.weight_bytes;
  loaded.plan = plan_memory(options, model.facts(), situation);
}

SamplingParameters recommended_sampling(const GenerationConfig& generation) {
  SamplingParameters sampling;
  sampling.temperature = generation.temperature.value_or(sampling.temperature);
  sampling.top_k = generation.top_k.value_or(sampling.top_k);
  sampling.top_p = generation.top_p.value_or(sampling.top_p);
  sampling.min_p = generation.min_p.value_or(sampling.min_p);
  sampling.repetition_penalty = generation.repetition_penalty.value_or(sampling.repetition_penalty);
  sampling.frequency_penalty = generation.frequency_penalty.value_or(sampling.frequency_penalty);
  sampling.presence_penalty = generation.presence_penalty.value_or(sampling.presence_penalty);
  return sampling;
}

// Chat models often name the token that ends a turn in the tokenizer's files alone.
std::vector<int32_t> end_tokens(const GenerationConfig& generation, const LoadedModel& loaded) {
  std::vector<int32_t> tokens = generation.eos_token_ids;
  const std::optional<int32_t> own = loaded.tokenizer ? loaded.tokenizer->eos_id() : std::nullopt;
  if (own && std::find(tokens.begin(), tokens.end(), *own) == tokens.end()) tokens.push_back(*own);
  std::erase_if(tokens,
                [&](int32_t token) { return token < 0 || token >= loaded.model->facts().vocabulary; });
  return tokens;
}

EngineInfo describe(const LoadedModel& loaded, const GenerationConfig& generation) {
  const MemoryPlan& plan = loaded.plan;
  return {.architecture = loaded.model->facts().architecture,
          .model_type = loaded.model->facts().model_type,
          .device = loaded.backend->description(),
          .on_gpu = loaded.backend->is_gpu(),
          .has_tokenizer = loaded.tokenizer.has_value(),
          .has_chat_template = loaded.chat_template.has_value(),
          .vocabulary_size = plan.capacity.vocabulary,
          .eos_tokens = end_tokens(generation, loaded),
          .default_sampling = recommended_sampling(generation),
          .context_length = plan.capacity.context,
          .max_total_tokens = plan.cache_tokens(),
          .max_running_requests = plan.capacity.slots,
          .chunked_prefill_size = plan.prefill_tokens,
          .page_size = plan.capacity.page_size,
          .task = loaded.model->facts().task,
          .pooled_size = plan.capacity.delivered_size,
          .draft_tokens = plan.capacity.draft_tokens};
}

void log_plan(const LoadedModel& loaded) {
  constexpr double kHopelessDraftCost = 0.6;
  const EngineOptions& options = loaded.options;
  const ModelFacts& facts = loaded.model->facts();
  const EngineInfo& info = loaded.info;
  const MemoryPlan& plan = loaded.plan;
  log_message(LogLevel::kInfo, "{} on {}: context {}, up to {} running requests, prefill in chunks of {}",
              info.architecture, info.device, info.context_length, info.max_running_requests,
              info.chunked_prefill_size);
  log_message(LogLevel::kInfo, "memory: {}", plan.summary());
  if (options.page_size.value_or(info.page_size) != info.page_size)
    log_message(LogLevel::kWarning, "--page-size is raised to {}, the least that suits a GPU",
                info.page_size);
  if (!options.context_length && facts.default_context.value_or(facts.context_limit) < facts.context_limit)
    log_message(LogLevel::kInfo, "--context-length can be raised to {}", facts.context_limit);
  if (plan.cache.states > 0 && plan.cache.states < info.max_running_requests) {
    log_message(LogLevel::kWarning,
                "only {} requests can run, since each needs a recurrent state; see --max-mamba-cache-size",
                plan.cache.states);
  }
  if (facts.draft && facts.draft->relative_cost > kHopelessDraftCost) {
    log_message(LogLevel::kWarning,
                "the draft model costs {:.0f}% of the model, and so will only slow it down",
                100 * facts.draft->relative_cost);
  }
  if (info.max_total_tokens < info.context_length) {
    log_message(LogLevel::kWarning,
                "the KV cache is smaller than the context, so a request may have at most {} tokens; "
                "--max-total-tokens and --mem-fraction-static set its size",
                info.max_total_tokens);
  }
}

// Says where the seconds of a start went.
class StageTimer {
 public:
  void end(const char* stage) {
    const Clock::time_point now = Clock::now();
    stages_ += formatted("{}{} {:.2f}", stages_.empty() ? "" : ", ", stage, Seconds(now - last_).count());
    last_ = now;
  }

  void log() const {
    log_message(LogLevel::kInfo, "loaded in {:.2f} s: {}", Seconds(last_ - start_).count(), stages_);
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  Clock::time_point start_ = Clock::now();
  Clock::time_point last_ = start_;
  std::string stages_;
};

}  // namespace

LoadedModel::LoadedModel(const EngineOptions& settings, const EngineSeam::WrapBackend& wrap)
    : options(settings) {
  // What fails quickly comes before what takes long.
  check_options(options);
  check_requested_quantization(options.quantization);
  StageTimer timer;
  backend = choose_backend(options);
  timer.end("device");
  if (wrap) backend = wrap(std::move(backend));
  const std::filesystem::path draft_folder = resolve_draft(options, /*weights=*/false);
  const DraftSource draft = read_draft_source(options, draft_folder);
  const std::filesystem::path folder =
      resolve_checkpoint({.model = options.model,
                          .revision = options.revision,
                          .weights = options.load_format != LoadFormat::kDummy,
                          .download_dir = options.download_dir,
                          .check_before_weights = [&](const std::filesystem::path& small_files) {
                            check_can_run(options, small_files, draft, *backend);
                          }});
  const Config config = read_model_config(folder, options.json_model_override_args);
  const GenerationConfig generation = read_generation_config(folder, config);
  build_model(options, folder, model, &draft);
  build_model(options, folder, outline_);
  check_determinism(options, model->facts(), *backend);

  // Should the weights fail, this future's destructor waits for the thread.
  std::future<void> text;
  if (wants_tokenizer(options, folder)) {
    const std::filesystem::path source = text_folder(options, folder);
    chat_template = ChatTemplate::load(source, options.chat_template, model->facts().architecture);
    text = std::async(std::launch::async, [this, source, draft_folder] {
      tokenizer.emplace(source);
      if (!draft_folder.empty()) check_draft_tokenizer(*tokenizer, draft_folder);
    });
  }
  timer.end("files");
  load_weights(options, folder, *this);
  timer.end("weights");
  if (text.valid()) text.get();
  timer.end("rest of the tokenizer");
  info = describe(*this, generation);
  log_plan(*this);

  backend->reserve(plan.capacity);
  runner.emplace(*model, *backend, plan.capacity,
                 CacheSizes{plan.cache.pages, plan.cache.window_pages, plan.cache.states});
  forward = [&model_runner = *runner](const StepShape& shape) { model_runner.forward(shape); };
  drafter = make_drafter(*this);
  timer.end("cache");
  if (info.task == Task::kGenerate) backend->warm_up(forward);
  if (backend->is_gpu()) timer.end("graphs");
  timer.log();
}

std::function<void()> LoadedModel::prepare_update(const std::string& name) {
  const auto check_config = [&](const std::filesystem::path& folder) {
    EngineOptions alike = options;
    alike.is_embedding = info.task != Task::kGenerate;
    std::optional<Model> other;
    build_model(alike, folder, other);
    if (!outline_->computes_as(*other, *backend)) {
      fail("{} differs from the model being served in its settings, and not only in its weights", name);
    }
  };
  const std::filesystem::path folder = resolve_checkpoint(
      {.model = name, .download_dir = options.download_dir, .check_before_weights = check_config});
  check_config(folder);
  auto tensors = std::make_shared<Safetensors>(folder);
  return [this, tensors, reload = model->prepare_reload(*tensors, *backend)] {
    reload();
    // Recorded steps hold the scales of an FP8 cache.
    const bool scaled = std::ranges::any_of(model->facts().attention_shapes, &AttentionShape::float8_cache);
    if (scaled && info.task == Task::kGenerate) backend->warm_up(forward);
  };
}

}  // namespace katydid
