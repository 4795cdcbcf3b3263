#include "tests/support/expected.h"

#include <fstream>

#include "base/error.h"
#include "base/json.h"
#include "base/random.h"
#include "tests/support/safetensors_writer.h"

namespace katydid::testing {
namespace {

namespace fs = std::filesystem;

DType type_named(const Json& name) {
  if (name == "F8_E4M3") return DType::kFloat8;
  if (name == "F32") return DType::kFloat32;
  return name == "F16" ? DType::kFloat16 : DType::kBFloat16;
}

LogitError error_in(const Json& summary) {
  return {summary.at("root_mean_square").get<double>(), summary.at("largest").get<double>()};
}

std::vector<float> values_of(const SeededTensor& tensor) {
  int64_t count = 1;
  for (const int64_t size : tensor.shape) count *= size;
  std::vector<float> values(count);
  for (int64_t index = 0; index < count; ++index) {
    values[index] = tensor.mean + tensor.amplitude * random_signed(tensor.seed, index);
  }
  return values;
}

// Returns how many tensors it changed.
int scale_in_place(const fs::path& path, const std::string& ending, float factor, float offset) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const auto read = [&](int64_t start, int64_t size) {
    std::string bytes(size, '\0');
    KATYDID_CHECK(file.seekg(start).read(bytes.data(), size));
    return bytes;
  };
  int64_t header_size = 0;
  KATYDID_CHECK(file.read(reinterpret_cast<char*>(&header_size), sizeof(header_size)));
  const Json header = parse_json(read(sizeof(header_size), header_size), path.string());
  int changed = 0;
  for (const auto& [name, entry] : header.items()) {
    if (!name.ends_with(ending)) continue;
    const auto range = entry.at("data_offsets").get<std::vector<int64_t>>();
    const int64_t start = int64_t{sizeof(header_size)} + header_size + range[0];
    const DType type = type_named(entry.at("dtype"));
    std::string bytes = read(start, range[1] - range[0]);
    for (int64_t index = 0; index < entry.at("shape").at(0).get<int64_t>(); ++index) {
      store_element(bytes.data(), type, index,
                    factor * (load_element(bytes.data(), type, index) + offset) - offset);
    }
    KATYDID_CHECK(file.seekp(start) << bytes);
    ++changed;
  }
  return changed;
}

}  // namespace

Expected read_expected(const fs::path& file, bool float8_input) {
  const Json json = read_json_file(file);
  const std::string variant = float8_input && json.contains("float8_input_sequences") ? "float8_input_" : "";
  const Json& error = json.at(variant + "bfloat16_error");
  Expected expected{.quantization = json.value("quantization", ""),
                    .bfloat16_error = error_in(error),
                    .bfloat16_lead_error = error.at("largest_in_lead").get<double>(),
                    .norm_gain = json.at("norm_gain").get<std::string>()};
  if (error.contains("selection")) {
    const Json& own = error.at("with_own_selection");
    expected.selection = {.swaps = error.at("selection").at("swaps").get<int64_t>(),
                          .error = error_in(own),
                          .lead_error = own.at("largest_in_lead").get<double>(),
                          .rope_interleave = json.at("indexer_rope_interleave").get<bool>()};
  }
  expected.gain_offset = json.value("gain_offset", 0.0F);
  expected.experts_per_token = json.value("experts_per_token", 0);
  if (!json.at("rope_theta").is_null()) expected.rope_theta = json.at("rope_theta").get<double>();
  for (const Json& entry : json.at(variant + "sequences")) {
    ExpectedSequence sequence{.tokens = entry.at("tokens").get<std::vector<int32_t>>(),
                              .leads = entry.at("leads").get<std::vector<float>>(),
                              .logits = entry.at("logits").get<std::vector<float>>()};
    sequence.choices = entry.value(
        "choices", std::vector(sequence.tokens.begin() + sequence.prompt_size(), sequence.tokens.end()));
    if (expected.selection) entry.at("selections").get_to(sequence.selections);
    expected.sequences.push_back(std::move(sequence));
  }
  return expected;
}

SeededCheckpoint read_seeded_checkpoint(const fs::path& file) {
  const Json json = read_json_file(file);
  SeededCheckpoint checkpoint{json_text(json.at("config")), type_named(json.at("storage")),
                              json.at("shards").get<size_t>()};
  if (json.contains("modelopt_file")) checkpoint.modelopt_file = json_text(json.at("modelopt_file"));
  for (const Json& tensor : json.at("tensors")) {
    checkpoint.tensors.push_back({.name = tensor.at("name").get<std::string>(),
                                  .shape = tensor.at("shape").get<std::vector<int64_t>>(),
                                  .seed = checkpoint.tensors.size(),
                                  .mean = tensor.at("mean").get<float>(),
                                  .amplitude = tensor.at("amplitude").get<float>()});
    checkpoint.tensors.back().bytes = tensor.value("type", "") == "U8";
    if (tensor.contains("type")) checkpoint.tensors.back().type = type_named(tensor.at("type"));
  }
  return checkpoint;
}

void SeededCheckpoint::write(const fs::path& folder) const {
  std::ofstream(folder / "config.json") << config;
  if (!modelopt_file.empty()) std::ofstream(folder / "hf_quant_config.json") << modelopt_file;
  Json index;
  for (size_t shard = 0; shard < shards; ++shard) {
    const std::string file =
        shards == 1 ? "model.safetensors" : formatted("model-{:05}-of-{:05}.safetensors", shard + 1, shards);
    SafetensorsWriter writer;
    for (size_t next = shard; next < tensors.size(); next += shards) {
      const SeededTensor& tensor = tensors[next];
      if (tensor.bytes) {
        std::string bytes;
        for (const float value : values_of(tensor)) bytes += static_cast<char>(static_cast<int>(value));
        writer.add_raw(tensor.name, "U8", tensor.shape, bytes);
      } else {
        writer.add(tensor.name, tensor.type.value_or(storage), tensor.shape, values_of(tensor));
      }
      index["weight_map"][tensor.name] = file;
    }
    writer.write(folder / file);
  }
  if (shards > 1) std::ofstream(folder / "model.safetensors.index.json") << json_text(index);
}

void copy_with_scaled_tensor(const fs::path& from, const fs::path& to, const std::string& ending,
                             float factor, float offset) {
  int changed = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    const fs::path copy = to / entry.path().filename();
    if (copy.extension() != ".json" && copy.extension() != ".safetensors") continue;
    fs::copy_file(entry.path(), copy);
    fs::permissions(copy, fs::perms::owner_write, fs::perm_options::add);
    if (copy.extension() == ".safetensors") changed += scale_in_place(copy, ending, factor, offset);
  }
  KATYDID_CHECK(changed == 1);
}

}  // namespace katydid::testing
