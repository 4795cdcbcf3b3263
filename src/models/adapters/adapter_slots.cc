#include "models/adapters/adapter_slots.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace katydid {
namespace {

constexpr size_t kAlignment = 256;

std::string_view last_name(std::string_view module) { return module.substr(module.rfind('.') + 1); }

bool is_named_by(const std::string& module, const std::string& target) {
  // SGLang and vLLM have these names for the modules that they stack.
  const std::string_view own = last_name(module);
  if (target == "qkv_proj" && (own == "q_proj" || own == "k_proj" || own == "v_proj")) return true;
  if (target == "gate_up_proj" && (own == "gate_proj" || own == "up_proj")) return true;
  return target == "all" || module == target || module.ends_with("." + target);
}

// Ranks divide an MLP with act-order by its groups, and so get other channels than their sources say.
void check_channel_order(const Source& source, const Quantization& quantization) {
  if (source.ranks == 1 || (source.shard != Shard::kInput && source.shard != Shard::kOutput)) return;
  for (const Scheme& scheme : quantization.schemes) {
    if (!scheme.codes || !scheme.codes->reordered) continue;
    fail(
        "with --tp-size, LoRA is not supported for the MLPs of a checkpoint that has act-order (desc_act or "
        "actorder); leave them out with --lora-target-modules");
  }
}

// The op only reads its memory, which is this file's to write.
std::byte* writable(const void* address) { return static_cast<std::byte*>(const_cast<void*>(address)); }

}  // namespace

AdapterSlots::AdapterSlots(const AdapterRoom& room, Parameters& parameters,
                           std::span<const Matrix* const> adaptable)
    : room_(room), parameters_(parameters) {
  for (Matrix& matrix : parameters.matrices) {
    if (std::ranges::find(adaptable, &matrix) == adaptable.end()) continue;
    Product product = product_of(matrix);
    if (std::ranges::none_of(product.parts, [&](const Part& part) { return modules_[part.module].targeted; }))
      continue;
    check_channel_order(matrix.sources.front(), parameters.quantization);
    matrix.low_rank = &products_.emplace_back(std::move(product)).op;
  }
  check_targets();
}

size_t AdapterSlots::module_of(const Source& source) {
  const auto found = std::ranges::find(modules_, source.module, &AdaptableModule::name);
  if (found != modules_.end()) return found - modules_.begin();
  const auto names_it = [&](const std::string& target) { return is_named_by(source.module, target); };
  modules_.push_back({source.module, source.stored_rows(), source.columns->size,
                      room_.target_modules.empty() || std::ranges::any_of(room_.target_modules, names_it)});
  return modules_.size() - 1;
}

// Neighbouring pieces of one module share its A, and so are one part.
AdapterSlots::Product AdapterSlots::product_of(const Matrix& matrix) {
  Product product{
      .op = {.input = {.columns = matrix.columns()}, .max_rank = room_.max_rank, .gated = matrix.gated}};
  for (const Source& source : matrix.sources) {
    const size_t module = module_of(source);
    if (product.parts.empty() || product.parts.back().module != module)
      product.parts.push_back({module, source.kept_columns});
    KATYDID_CHECK(product.parts.size() <= kMaxAdaptedParts);
    for (const Range outputs : source.kept_runs()) {
      product.parts.back().outputs.push_back(outputs);
      product.op.sums.columns += outputs.size;
    }
    product.op.parts = static_cast<int32_t>(product.parts.size());
    product.op.part_ends[product.op.parts - 1] = product.op.sums.columns;
  }
  return product;
}

void AdapterSlots::check_targets() const {
  for (const std::string& target : room_.target_modules) {
    if (std::ranges::any_of(modules_,
                            [&](const AdaptableModule& module) { return is_named_by(module.name, target); }))
      continue;
    fail("--lora-target-modules names {}, but in this model only these can be adapted: {}", target,
         kinds_of_module());
  }
}

std::string AdapterSlots::kinds_of_module() const {
  std::vector<std::string_view> kinds;
  std::string text;
  for (const AdaptableModule& module : modules_) {
    const std::string_view kind = last_name(module.name);
    if (std::ranges::count(kinds, kind) > 0) continue;
    text += formatted("{}{}", kinds.empty() ? "" : ", ", kind);
    kinds.push_back(kind);
  }
  return text;
}

size_t AdapterSlots::factor_bytes(const Product& product) const {
  return round_up(element_bytes_ * product.op.first_of_a(room_.slots, 0), kAlignment);
}

size_t AdapterSlots::rank_bytes() const {
  return round_up(sizeof(int32_t) * kMaxAdaptedParts * room_.slots, kAlignment);
}

size_t AdapterSlots::bytes() const {
  size_t total = 0;
  for (const Product& product : products_) total += rank_bytes() + factor_bytes(product);
  return total;
}

void AdapterSlots::allocate(Backend& backend) {
  element_bytes_ = size_of(backend.activation_type());
  try {
    memory_ = backend.allocate(bytes());
  } catch (const Error& error) {
    fail("{}; lower --max-loras-per-batch or --max-lora-rank", error.what());
  }
  auto* next = static_cast<std::byte*>(memory_.get());
  for (Product& product : products_) {
    product.op.ranks = reinterpret_cast<const int32_t*>(next);
    product.op.factors = next + rank_bytes();
    next += rank_bytes() + factor_bytes(product);
  }
}

void AdapterSlots::place(int32_t slot, const AdapterWeights& weights, Backend& backend) const {
  KATYDID_CHECK(slot >= 0 && slot < room_.slots && weights.modules.size() == modules_.size());
  std::vector<std::byte> factors;
  for (const Product& product : products_) {
    const AddLowRank& op = product.op;
    const std::vector<Part>& parts = product.parts;
    std::array<int32_t, kMaxAdaptedParts> ranks{};
    for (int32_t part = 0; part < op.parts; ++part)
      ranks[part] = static_cast<int32_t>(weights.modules[parts[part].module].rank);
    const int32_t rows = std::ranges::max(ranks);
    KATYDID_CHECK(rows <= op.max_rank);
    const size_t used_bytes = element_bytes_ * rows * op.factor_columns();
    factors.resize(std::max(factors.size(), used_bytes));
    for (int32_t part = 0; part < op.parts; ++part) {
      const AdaptableModule& module = modules_[parts[part].module];
      const std::byte* values = weights.values.data() + weights.modules[parts[part].module].offset;
      for (int64_t j = 0; j < ranks[part]; ++j) {
        const auto copy = [&](int64_t source, Range kept, int64_t column) {
          std::memcpy(&factors[(j * op.factor_columns() + column) * element_bytes_],
                      values + (source + kept.first) * element_bytes_, kept.size * element_bytes_);
        };
        copy(j * module.inputs, parts[part].inputs, op.first_of_a(0, part));
        int64_t column = op.first_of_b(0) + op.part_start(part);
        for (const Range outputs : parts[part].outputs) {
          copy(int64_t{ranks[part]} * module.inputs + j * module.outputs, outputs, column);
          column += outputs.size;
        }
      }
    }
    backend.upload(writable(op.ranks) + slot * sizeof ranks, ranks.data(), sizeof ranks);
    if (rows > 0)
      backend.upload(writable(op.factors) + op.first_of_a(slot, 0) * element_bytes_, factors.data(),
                     used_bytes);
  }
}

}  // namespace katydid
