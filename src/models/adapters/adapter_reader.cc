#include "models/adapters/adapter_reader.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <string_view>

#include "base/error.h"
#include "checkpoint/peft.h"
#include "checkpoint/weight_files.h"
#include "models/adapters/adapter_slots.h"

namespace katydid {
namespace {

// Of a dummy B, which then changes its module's outputs by about a tenth.
constexpr float kDummyGain = 0.1F;

class AdapterReader {
 public:
  AdapterReader(const std::filesystem::path& folder, const AdapterSlots& slots, DType type)
      : folder_(folder), config_(folder), slots_(slots), type_(type) {
    weights_.modules.resize(slots.modules().size());
    for (size_t index = 0; index < slots.modules().size(); ++index) {
      const std::string name = bare(slots.modules()[index].name);
      indices_[name] = index;
      for (const auto& [usual, other] : slots.parameters().other_names) {
        if (const size_t start = name.find(usual); start != std::string::npos)
          indices_.try_emplace(std::string(name).replace(start, usual.size(), other), index);
      }
    }
  }

  AdapterWeights read() && {
    Safetensors tensors = open_peft_tensors(folder_);
    for (const PeftModule& module : read_peft_modules(tensors)) {
      if (is_unused(module.name)) continue;
      const auto found = indices_.find(bare(module.name));
      if (found == indices_.end()) refuse_module(module.name);
      const AdaptableModule& target = slots_.modules()[found->second];
      const int32_t rank = config_.rank_of(module.name);
      HostMatrix b = matrix_of(*module.b, {target.outputs, rank}, target, rank);
      std::swap(b.rows, b.columns);
      std::swap(b.row_stride, b.column_stride);
      add(module.name, found->second, matrix_of(*module.a, {rank, target.inputs}, target, rank), b);
    }
    return finish();
  }

  AdapterWeights draw() && {
    const ModuleList targets = config_.targets();
    const uint64_t seed = std::hash<std::string>()(folder_.filename());
    for (size_t index = 0; index < slots_.modules().size(); ++index) {
      const AdaptableModule& module = slots_.modules()[index];
      if (!targets.contains(module.name)) continue;
      const int32_t rank = config_.rank_of(module.name);
      const auto dummy = [&](int32_t columns, uint64_t which, int32_t terms, float gain) {
        return HostMatrix{.rows = rank,
                          .columns = columns,
                          .row_stride = columns,
                          .seed = random_bits(seed, 2 * index + which),
                          .amplitude = gain * std::sqrt(3.0F / static_cast<float>(terms))};
      };
      add(module.name, index, dummy(module.inputs, 0, module.inputs, 1),
          dummy(module.outputs, 1, rank, kDummyGain));
    }
    return finish();
  }

 private:
  // An adapter may have been trained on the model with its head or without, or within a multimodal one.
  std::string bare(std::string_view name) const {
    size_t longest = 0;
    for (const std::string& prefix : slots_.parameters().body_prefixes) {
      if (name.starts_with(prefix)) longest = std::max(longest, prefix.size());
    }
    return std::string(name.substr(longest));
  }

  // Such as a vision encoder, which text does not go through.
  bool is_unused(const std::string& module) const {
    return std::ranges::any_of(slots_.parameters().ignored_prefixes, [&](const std::string& prefix) {
      return (bare(module) + ".").starts_with(bare(prefix));
    });
  }

  [[noreturn]] void refuse_module(const std::string& module) const {
    const std::string name = bare(module);
    if (name.find(".experts") != std::string::npos)
      fail("it adapts {}, and routed experts cannot be adapted; merge it into the model", module);
    for (const Matrix& matrix : slots_.parameters().matrices) {
      for (const Source& source : matrix.sources) {
        if (bare(source.name) != name + ".weight" && source.tied_name != name + ".weight") continue;
        fail("it adapts {}, but in this model only these can be adapted: {}", module,
             slots_.kinds_of_module());
      }
    }
    fail("it adapts {}, which this model does not have; it was made for another", module);
  }

  static HostMatrix matrix_of(const StoredTensor& tensor, const std::vector<int64_t>& shape,
                              const AdaptableModule& module, int32_t rank) {
    if (tensor.shape != shape) {
      fail(
          "{} has shape {} and not {}: in this model that module has {} inputs and {} outputs, and {} gives "
          "it rank {}",
          tensor.name, shape_text(tensor.shape), shape_text(shape), module.inputs, module.outputs,
          kAdapterConfigFile, rank);
    }
    return {.data = tensor.data,
            .type = tensor.float_type(),
            .rows = static_cast<int32_t>(shape[0]),
            .columns = static_cast<int32_t>(shape[1]),
            .row_stride = shape[1]};
  }

  // `b` is transposed.
  void add(const std::string& name, size_t index, const HostMatrix& a, const HostMatrix& b) {
    if (!slots_.modules()[index].targeted) fail("it adapts {}, which --lora-target-modules leaves out", name);
    if (a.rows > slots_.room().max_rank)
      fail("it has rank {} in {}, and --max-lora-rank is {}", a.rows, name, slots_.room().max_rank);
    if (weights_.modules[index].rank > 0) fail("it adapts {} twice, under two names", name);
    weights_.modules[index] = {a.rows, weights_.values.size()};
    append(name, a, 1);
    append(name, b, config_.scale_of(name));
  }

  void append(const std::string& name, const HostMatrix& matrix, float scale) {
    auto place = static_cast<int64_t>(weights_.values.size() / size_of(type_));
    weights_.values.resize((place + int64_t{matrix.rows} * matrix.columns) * size_of(type_));
    for (int32_t row = 0; row < matrix.rows; ++row) {
      for (int32_t column = 0; column < matrix.columns; ++column) {
        const float value = scale * matrix.element(row, column);
        if (!std::isfinite(value)) fail("its weights for {} are not all finite", name);
        store_element(weights_.values.data(), type_, place++, value);
      }
    }
  }

  AdapterWeights finish() {
    if (weights_.values.empty()) fail("it adapts no module that this model runs");
    weights_.values.shrink_to_fit();
    return std::move(weights_);
  }

  std::filesystem::path folder_;
  PeftConfig config_;
  const AdapterSlots& slots_;
  DType type_;
  std::map<std::string, size_t> indices_;  // of AdapterSlots::modules, by their bare names
  AdapterWeights weights_;
};

}  // namespace

AdapterWeights read_adapter(const std::filesystem::path& folder, const AdapterSlots& slots, DType type,
                            bool dummy) {
  AdapterReader reader(folder, slots, type);
  std::error_code ignored;
  if (dummy && !std::filesystem::exists(folder / kAdapterWeightsFile, ignored))
    return std::move(reader).draw();
  return std::move(reader).read();
}

}  // namespace katydid
