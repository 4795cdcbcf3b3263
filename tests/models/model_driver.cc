#include "tests/models/model_driver.h"

namespace katydid::testing {
namespace {

// Small, so that short sequences have several, except where a GPU's fastest indexer needs the server's size.
int32_t page_size_for(const ModelFacts& facts, const Backend& backend) {
  return backend.is_gpu() && facts.latent_shape ? 64 : 16;
}

}  // namespace

ModelDriver::ModelDriver(std::unique_ptr<Backend> backend, const Config& config, Safetensors* tensors,
                         int32_t sequences, int32_t context, const Quantization& quantization,
                         const DriverExtras& extras)
    : backend_(std::move(backend)),
      model_(config, quantization, extras.pooling, extras.draft, extras.placement),
      capacity_{.tokens = sequences * context,
                .slots = sequences,
                .logit_rows = sequences * context,
                .context = context,
                .page_size = page_size_for(model_.facts(), *backend_),
                .vocabulary = model_.facts().vocabulary,
                .attention_shapes = model_.facts().attention_shapes,
                .latent_shape = model_.facts().latent_shape,
                .delta_shape = model_.facts().delta_shape,
                .programs = model_.facts().draft ? kDraftProgram + 1 : 1,
                .reduced_size = extras.ranks != nullptr ? model_.facts().hidden : 0,
                .attention_groups = extras.placement.layout.attention_groups,
                .attention_group = extras.placement.attention_group()} {
  model_.load(tensors, *backend_, context, extras.draft_tensors);
  ranks_ = extras.ranks;
  if (ranks_ != nullptr) backend_->join(*ranks_);
  backend_->reserve(capacity_);
  runner_.emplace(model_, *backend_, capacity_,
                  CacheSizes{.pages = sequences * divide_up(context, capacity_.page_size),
                             .recurrent_states = sequences});
}

void ModelDriver::feed(const std::vector<Piece>& pieces) { run(batch_of(pieces)); }

std::vector<float> ModelDriver::logits(const std::vector<Piece>& pieces, int32_t program) {
  Batch batch = batch_of(pieces);
  batch.program = program;
  for (const Piece& piece : pieces) {
    for (int32_t offset = 0; offset < std::ssize(piece.tokens); ++offset) {
      batch.sampling.push_back({.token_row = static_cast<int32_t>(batch.sampling.size()),
                                .slot = piece.sequence,
                                .position = piece.first + offset + 1,
                                .scored_token = 0});
    }
  }
  Tensor logits;
  backend_->launch(batch, [&](const StepShape& shape) { logits = runner_->forward_to_logits(shape); });
  backend_->collect();
  std::vector<float> values(batch.sampling.size() * logits.columns);
  backend_->download(values.data(), logits.data, values.size() * sizeof(float));
  return values;
}

std::vector<ScoredToken> ModelDriver::choose(const std::vector<Piece>& pieces) {
  Batch batch = batch_of(pieces);
  int32_t rows = 0;
  for (const Piece& piece : pieces) {
    const auto size = static_cast<int32_t>(piece.tokens.size());
    rows += size;
    batch.sampling.push_back(
        {.token_row = rows - 1, .slot = piece.sequence, .position = piece.first + size, .top_logprobs = 0});
  }
  return run(batch).chosen;
}

void ModelDriver::warm_up() {
  backend_->warm_up([&](const StepShape& shape) { runner_->forward(shape); });
  // Recording takes memory, which on a shared GPU must not happen while another rank's step waits.
  if (ranks_ != nullptr) ranks_->gather_from_all(0);
}

Batch ModelDriver::batch_of(const std::vector<Piece>& pieces) const {
  const int32_t pages_each = divide_up(capacity_.context, capacity_.page_size);
  Batch batch;
  for (const Piece& piece : pieces) {
    const auto size = static_cast<int32_t>(piece.tokens.size());
    batch.sequences.push_back({.past_tokens = piece.first,
                               .new_tokens = size,
                               .first_page = static_cast<int32_t>(batch.pages.size()),
                               .source_state = piece.sequence,
                               .target_state = piece.sequence,
                               .group = 3 * piece.sequence % capacity_.attention_groups});
    // Each token goes on from the hidden state of the one before.
    for (int32_t offset = 0; model_.facts().draft && offset < size; ++offset) {
      const HiddenRows rows(capacity_);
      const int32_t kept = rows.of_draft(piece.sequence);
      const int32_t earlier = piece.first > 0 ? rows.first_kept() + kept : -1;
      batch.gathered_rows.push_back(offset > 0 ? static_cast<int32_t>(batch.gathered_rows.size()) - 1
                                               : earlier);
      batch.scattered_rows.push_back(offset == size - 1 ? kept : -1);
    }
    batch.tokens.insert(batch.tokens.end(), piece.tokens.begin(), piece.tokens.end());
    for (int32_t page = 0; page < divide_up(piece.first + size, capacity_.page_size); ++page) {
      batch.pages.push_back((pages_each - 1 - page) * capacity_.slots + piece.sequence);
    }
  }
  return batch;
}

StepResult ModelDriver::run(const Batch& batch) {
  backend_->launch(batch, [&](const StepShape& shape) { runner_->forward(shape); });
  return backend_->collect();
}

}  // namespace katydid::testing
