#include "engine/loaded_model.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/config.h"
#include "checkpoint/hub.h"
#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"
#include "engine/adapters/settings.h"
#include "engine/ranks/layout.h"
#include "engine/speculation/settings.h"
#include "models/adapters/adapter_slots.h"

namespace katydid {
namespace {

Seat lone_seat(const EngineOptions& options, int32_t rank) {
  check_options(options);
  return choose_seats(options, rank, 1).front();
}

double token_seconds(const ModelFacts& facts, const PeakRate& rate) {
  if (rate.bfloat16 == 0) return 0;
  return static_cast<double>(facts.active_weights - facts.active_float8_weights) / rate.bfloat16 +
         static_cast<double>(facts.active_float8_weights) / rate.float8;
}

MemorySituation situation_of(const LoadedModel& loaded, const Model& model, const MemoryOffer& offer) {
  Backend& backend = *loaded.backend;
  return {
      .on_gpu = backend.is_gpu(),
      .total_bytes = offer.total_bytes,
      .usable_bytes = offer.free_bytes + offer.weight_bytes,
      .weight_bytes = offer.weight_bytes,
      .token_seconds = token_seconds(model.facts(), loaded.peak_rate),
      .activation_bytes = [&](const Capacity& capacity) { return model.activation_bytes(capacity, backend); },
      .scratch_bytes = [&](const Capacity& capacity) { return backend.scratch_bytes(capacity); },
  };
}

MemoryOffer offer_of(const LoadedModel& loaded, const Model& model) {
  const MemoryInfo memory = loaded.backend->memory();
  return {memory.total_bytes / loaded.seat.sharers, memory.free_bytes / loaded.seat.sharers,
          model.weight_bytes(choose_context_length(loaded.options, model.facts()))};
}

Quantization quantization_for(const EngineOptions& options, const Config& config,
                              const std::filesystem::path& folder) {
  Quantization quantization = read_quantization(config, folder, options.quantization);
  quantization.float8_cache = options.kv_cache_type == CacheType::kFloat8;
  return quantization;
}

void build_model(const EngineOptions& options, const std::filesystem::path& folder,
                 std::optional<Model>& model, const DraftSource* draft = nullptr,
                 const Placement& placement = {}) {
  const Config config = read_model_config(folder, options.json_model_override_args);
  PoolingSettings pooling = read_pooling_settings(folder);
  pooling.wanted = pooling.wanted || options.is_embedding;
  model.emplace(config, quantization_for(options, config, folder), pooling, draft, placement);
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

// A plan that cannot work should not cost the wait for the weights.
void build_if_it_can_run(const LoadedModel& loaded, const std::filesystem::path& folder,
                         const ModelFiles& files, std::optional<Model>& model) {
  build_model(loaded.options, folder, model, &files.draft, loaded.seat.placement);
  if (files.adapter_room) model->make_room_for_adapters(*files.adapter_room);
  check_determinism(loaded.options, model->facts(), *loaded.backend);
  const MemoryOffer offer = offer_of(loaded, *model);
  MemorySituation situation = situation_of(loaded, *model, offer);
  situation.usable_bytes = offer.free_bytes;
  plan_memory(loaded.options, model->facts(), situation);
}

// Empty if the draft has no checkpoint of its own.
std::filesystem::path resolve_draft(const EngineOptions& options, bool weights) {
  if (options.draft_model.empty() || options.speculation == Speculation::kNextN) return {};
  return resolve_checkpoint({.model = options.draft_model,
                             .revision = options.draft_revision,
                             .weights = weights,
                             .download_dir = options.download_dir});
}

}  // namespace

LoadedModel::LoadedModel(const EngineOptions& settings, const EngineSeam::WrapBackend& wrap, int32_t rank)
    : LoadedModel(settings, lone_seat(settings, rank), wrap) {
  ModelFiles files = find_files();
  declare(files);
  fetch_draft_weights(files);
  load_weights(files);
  plan_within(memory());
  log_plan();
  reserve();
  allocate();
  warm_up();
}

LoadedModel::LoadedModel(const EngineOptions& settings, const Seat& place,
                         const EngineSeam::WrapBackend& wrap)
    : options(settings), seat(place) {
  check_requested_quantization(options.quantization);
  backend = open_device(options, seat);
  if (seat.on_gpu) peak_rate = cuda_peak_rate(seat.gpu_index);
  if (wrap) backend = wrap(std::move(backend));
}

ModelFiles LoadedModel::find_files() const {
  ModelFiles files{.draft_folder = resolve_draft(options, /*weights=*/false)};
  files.draft = read_draft_source(options, files.draft_folder);
  files.adapter_room = plan_adapter_room(options);
  files.folder = resolve_checkpoint({.model = options.model,
                                     .revision = options.revision,
                                     .weights = options.load_format != LoadFormat::kDummy,
                                     .download_dir = options.download_dir,
                                     .check_before_weights = [&](const std::filesystem::path& small_files) {
                                       std::optional<Model> trial;
                                       build_if_it_can_run(*this, small_files, files, trial);
                                     }});
  return files;
}

void LoadedModel::declare(const ModelFiles& files) {
  build_if_it_can_run(*this, files.folder, files, model);
  build_model(options, files.folder, outline_);
}

void LoadedModel::fetch_draft_weights(ModelFiles& files) const {
  if (options.load_format == LoadFormat::kSafetensors) files.draft_folder = resolve_draft(options, true);
}

void LoadedModel::load_weights(const ModelFiles& files) {
  std::optional<Safetensors> tensors;
  std::optional<Safetensors> draft_tensors;
  if (options.load_format == LoadFormat::kSafetensors) tensors.emplace(files.folder);
  if (tensors && !files.draft_folder.empty()) draft_tensors.emplace(files.draft_folder);
  model->load(tensors ? &*tensors : nullptr, *backend, choose_context_length(options, model->facts()),
              draft_tensors ? &*draft_tensors : nullptr);
}

// Padding and the allocator's rounding are only known now.
MemoryOffer LoadedModel::memory() const { return offer_of(*this, *model); }

void LoadedModel::plan_within(const MemoryOffer& offer) {
  const ModelFacts& facts = model->facts();
  plan = plan_memory(options, facts, situation_of(*this, *model, offer));
  info = {.architecture = facts.architecture,
          .model_type = facts.model_type,
          .device = backend->description(),
          .on_gpu = backend->is_gpu(),
          .vocabulary_size = plan.capacity.vocabulary,
          .context_length = plan.capacity.context,
          .max_total_tokens = plan.cache_tokens(),
          .max_running_requests = plan.capacity.slots,
          .chunked_prefill_size = plan.prefill_tokens,
          .page_size = plan.capacity.page_size,
          .task = facts.task,
          .pooled_size = plan.capacity.delivered_size,
          .draft_tokens = plan.capacity.draft_tokens};
}

void LoadedModel::reserve() { backend->reserve(plan.capacity); }

void LoadedModel::allocate() {
  runner.emplace(*model, *backend, plan.capacity,
                 CacheSizes{plan.cache.pages, plan.cache.window_pages, plan.cache.states});
  forward = [&model_runner = *runner](const StepShape& shape) { model_runner.forward(shape); };
}

void LoadedModel::warm_up() {
  if (info.task == Task::kGenerate) backend->warm_up(forward);
}

void LoadedModel::log_plan() const {
  constexpr double kHopelessDraftCost = 0.6;
  const ModelFacts& facts = model->facts();
  log_message(LogLevel::kInfo, "{} on {}: context {}, up to {} running requests, prefill in chunks of {}",
              info.architecture, info.device, info.context_length, info.max_running_requests,
              info.chunked_prefill_size);
  log_message(LogLevel::kInfo, "memory: {}", plan.summary());
  if (const AdapterSlots* slots = model->adapter_slots()) {
    log_message(LogLevel::kInfo, "of the weights, {} is room for {} adapters of rank up to {}",
                formatted_bytes(slots->bytes()), slots->room().slots, slots->room().max_rank);
  }
  if (options.page_size.value_or(info.page_size) != info.page_size)
    log_message(LogLevel::kWarning, "--page-size is raised to {}, the least that suits a GPU",
                info.page_size);
  if (!options.context_length && facts.default_context.value_or(facts.context_limit) < facts.context_limit)
    log_message(LogLevel::kInfo, "--context-length can be raised to {}", facts.context_limit);
  if (const int32_t states = plan.cache.states * plan.capacity.attention_groups;
      states > 0 && states < info.max_running_requests) {
    log_message(LogLevel::kWarning,
                "only {} requests can run, since each needs a recurrent state; see --max-mamba-cache-size",
                states);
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

std::string LoadedModel::blame(int32_t replica, const std::exception& error) const {
  if (all_ranks_of(options) == 1) return error.what();
  return formatted("rank {}: {}", replica * options.tp_size + seat.placement.rank, error.what());
}

std::filesystem::path LoadedModel::find_update(const std::string& name) const {
  const auto check_config = [&](const std::filesystem::path& folder) {
    EngineOptions alike = options;
    alike.is_embedding = info.task != Task::kGenerate;
    std::optional<Model> other;
    build_model(alike, folder, other);
    if (!outline_->computes_as(*other, *backend)) {
      fail("{} differs from the model being served in its settings, and not only in its weights", name);
    }
  };
  std::filesystem::path folder = resolve_checkpoint(
      {.model = name, .download_dir = options.download_dir, .check_before_weights = check_config});
  check_config(folder);
  return folder;
}

std::function<void()> LoadedModel::prepare_update(const std::filesystem::path& folder) {
  auto tensors = std::make_shared<Safetensors>(folder);
  return [tensors, reload = model->prepare_reload(*tensors, *backend)] { reload(); };
}

}  // namespace katydid
