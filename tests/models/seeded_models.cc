#include "tests/models/seeded_models.h"

#include "base/format.h"
#include "checkpoint/safetensors.h"
#include "ops/reference/reference_backend.h"
#include "tests/models/model_driver.h"
#include "tests/support/files.h"

namespace katydid::testing {
namespace {

std::vector<float> prompt_logits(const Config& config, Safetensors* tensors,
                                 const Quantization& quantization) {
  const std::vector<int32_t> tokens{3, 1, 4, 1, 5};
  return ModelDriver(make_reference_backend(), config, tensors, 1, 8, quantization)
      .logits({{.tokens = tokens}});
}

}  // namespace

SeededCheckpoint seeded(std::string_view name) {
  return read_seeded_checkpoint(repository_path(formatted("tests/oracle/expected/seeded/{}.json", name)));
}

Config config_of(std::string_view name, std::string_view overrides) {
  return Config::from_text(seeded(name).config).overridden(overrides);
}

std::vector<float> logits_with(const Config& config, Safetensors* tensors) {
  return prompt_logits(config, tensors, read_quantization(config));
}

std::vector<float> logits_of(const SeededCheckpoint& checkpoint, std::string_view overrides) {
  const TemporaryFolder folder;
  checkpoint.write(folder.path());
  Safetensors tensors(folder.path());
  const Config config = read_model_config(folder.path(), overrides);
  return prompt_logits(config, &tensors, read_quantization(config, folder.path()));
}

}  // namespace katydid::testing
