#include "models/latent_layers.h"

#include "base/error.h"
#include "models/latent_attention.h"

namespace katydid {
namespace {

// The whole model is built, so that the layers are those that serve, but the rest of it is made tiny.
Config with_little_but_attention(const Config& config, int32_t layers) {
  return config.overridden(
      formatted(R"({{"num_hidden_layers": {}, "first_k_dense_replace": {}, "mlp_layer_types": null,
                     "intermediate_size": 128, "vocab_size": 128}})",
                layers, layers));
}

}  // namespace

LatentLayers::LatentLayers(const Config& config, const Quantization& quantization, int32_t count,
                           Backend& backend, int32_t context)
    : model_(with_little_but_attention(config, count), quantization), backend_(backend) {
  if (!facts().latent_shape) fail("{}: {} has no latent attention", config.source(), facts().architecture);
  model_.load(nullptr, backend, context);
}

int32_t LatentLayers::hidden() const { return model_.decoder_->hidden; }

int32_t LatentLayers::projected_columns() const { return layer(0).projected_columns(); }

size_t LatentLayers::arena_bytes(int32_t token_rows) const {
  Step dry_run({.token_rows = token_rows}, backend_, false);
  const Tensor rows{nullptr, backend_.activation_type(), token_rows, hidden()};
  run(dry_run, 0, {.input = rows, .out = rows});
  return dry_run.peak_bytes();
}

void LatentLayers::forward(int32_t index, const Operands& operands) const {
  Step step({.token_rows = operands.input.rows}, backend_, operands.arena, operands.states);
  run(step, index, operands);
}

const LatentLayer& LatentLayers::layer(int32_t index) const {
  // Attention and MLPs alternate.
  return dynamic_cast<const LatentLayer&>(*model_.decoder_->blocks.at(size_t{2} * index).sublayer);
}

void LatentLayers::run(Step& step, int32_t index, const Operands& operands) const {
  step.take_selection(model_.decoder_->selected_tokens);
  if (operands.projected.present()) {
    layer(index).attend(step, operands.input, operands.projected, operands.out);
  } else {
    layer(index).forward(step, operands.input, operands.out);
  }
}

}  // namespace katydid
