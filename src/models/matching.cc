#include "models/matching.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "models/cache_scales.h"
#include "models/cuts.h"

namespace katydid {
namespace {

// Calibrated scales of activations, which are scaled as they come, and of a KV cache that may not be FP8.
constexpr std::string_view kCalibrationEndings[] = {".input_scale",
                                                    ".input_global_scale",
                                                    ".input_zero_point",
                                                    "activation_scale",
                                                    ".act_scale",
                                                    ".output_scale",
                                                    ".kv_scale",
                                                    ".q_scale",
                                                    ".k_scale",
                                                    ".v_scale",
                                                    ".prob_scale",
                                                    ".k_bias",
                                                    ".v_bias"};

template <typename Endings>
bool ends_with_any(std::string_view name, const Endings& endings) {
  return std::any_of(std::begin(endings), std::end(endings),
                     [&](std::string_view ending) { return name.ends_with(ending); });
}

std::string_view first_component(std::string_view name) { return name.substr(0, name.find('.')); }

// In the rows that this rank keeps.
bool hold_same_values(const StoredTensor& first, const StoredTensor& second, const Source& source) {
  const DType first_type = first.float_type();
  const DType second_type = second.float_type();
  const int64_t start = int64_t{source.kept_rows.first} * source.columns->size;
  const int64_t elements = int64_t{source.kept_rows.size} * source.columns->size;
  if (first_type == second_type) {
    const size_t size = size_of(first_type);
    return std::memcmp(first.data + start * size, second.data + start * size, elements * size) == 0;
  }
  for (int64_t index = start; index < start + elements; ++index) {
    if (load_element(first.data, first_type, index) != load_element(second.data, second_type, index))
      return false;
  }
  return true;
}

HostMatrix as_stored(HostMatrix matrix, const Source& source) {
  if (!source.transposed) return matrix;
  matrix.row_stride = 1;
  matrix.column_stride = matrix.rows;
  return matrix;
}

HostMatrix interleaved_part(const HostMatrix& expert, const FusedPlace& place) {
  HostMatrix part = slice(expert, {place.part, expert.rows / place.parts}, {0, expert.columns}, place.name);
  part.row_stride *= place.parts;
  return part;
}

void check_float4(const StoredTensor& blocks, const StoredTensor& exponents) {
  constexpr int kNan = 0xFF;
  for (const StoredTensor* tensor : {&blocks, &exponents}) {
    if (tensor->dtype != "U8")
      fail("{}: {} is {}, but MXFP4 is stored as U8", tensor->file, tensor->name, tensor->dtype);
  }
  if (std::memchr(exponents.data, kNan, exponents.bytes) != nullptr)
    fail("{}: {} holds a scale of nan", exponents.file, exponents.name);
  Safetensors::release(exponents);
}

// Older GPTQ files give every module a bias.
bool is_zero_bias(const StoredTensor& tensor) {
  return tensor.name.ends_with(".bias") && std::all_of(tensor.data, tensor.data + tensor.bytes,
                                                       [](std::byte byte) { return byte == std::byte{}; });
}

CodeForm form_of(const Match& match) { return match.codes ? match.codes->form() : CodeForm{}; }

// MXFP8 is stored as FP8, but widened.
bool stays_float8(const Match& match) { return !match.codes && is_float8(*match.tensor); }

class Matcher {
 public:
  Matcher(const Parameters& parameters, Safetensors& tensors) : parameters_(parameters), tensors_(tensors) {}

  Matches match_all() && {
    for (const Matrix& matrix : parameters_.matrices) {
      // So that every rank finds the same faults, and none takes another's experts for strays.
      for (const Source& source : matrix.elsewhere) match(source);
      for (const Source& source : matrix.sources) matches_.of_source[&source] = match(source);
      if (!matrix.never_float8) check_alike(matrix);
    }
    for (const Vector& vector : parameters_.vectors) {
      for (const Source& source : vector.sources) matches_.of_source[&source] = match(source);
    }
    sort_rows_for_cuts();
    for (const Float8Cache& cache : parameters_.float8_caches) {
      matches_.cache_scales[&cache] =
          read_cache_scales(cache.prefix, [this](const std::string& name) { return find(name); });
    }
    check_unread();
    return std::move(matches_);
  }

 private:
  std::string_view without_prefix(std::string_view name) const {
    size_t longest = 0;
    for (const std::string& prefix : parameters_.body_prefixes) {
      if (name.starts_with(prefix)) longest = std::max(longest, prefix.size());
    }
    return name.substr(longest);
  }

  const StoredTensor* find(const std::string& name) {
    if (name.empty()) return nullptr;
    std::vector<std::string> spellings{name};
    for (const auto& [usual, other] : parameters_.other_names) {
      const size_t start = name.find(usual);
      if (start != std::string::npos)
        spellings.push_back(std::string(name).replace(start, usual.size(), other));
    }
    for (const std::string_view spelling : spellings) {
      if (tensors_.contains(spelling)) return &tensors_.read(spelling);
      const std::string bare(without_prefix(spelling));
      if (bare == spelling) continue;
      for (const std::string& prefix : parameters_.body_prefixes) {
        if (tensors_.contains(prefix + bare)) return &tensors_.read(prefix + bare);
      }
      if (tensors_.contains(bare)) return &tensors_.read(bare);
    }
    return nullptr;
  }

  const Scheme* first_float8_scheme() const {
    for (const Scheme& scheme : parameters_.quantization.schemes) {
      if (!scheme.codes) return &scheme;
    }
    return nullptr;
  }

  // `place` is given for a tensor that holds every expert.
  void check(const StoredTensor& tensor, const Source& source, const FusedPlace* place = nullptr) const {
    // A quantised tensor's shape is often wrong too, but its type says more.
    if (!is_float8(tensor) || source.module.empty() || source.transposed) {
      tensor.float_type();
    } else if (first_float8_scheme() == nullptr) {
      fail("{}: {} is FP8, but neither a quantization_config in {} nor {} says so", tensor.file, tensor.name,
           parameters_.config_source, kModelOptFile);
    }
    std::vector<int64_t> shape{int64_t{source.stored_rows()} * (place != nullptr ? place->parts : 1)};
    if (source.convolution) shape.push_back(1);
    if (source.columns) shape.insert(source.transposed ? shape.begin() : shape.end(), source.columns->size);
    if (place != nullptr) shape.insert(shape.begin(), place->experts);
    check_shape(tensor, source, shape);
  }

  void check_shape(const StoredTensor& tensor, const Source& source,
                   const std::vector<int64_t>& shape) const {
    if (tensor.shape == shape) return;
    fail("{}: {} has shape {}, but {} calls for {} ({}{})", tensor.file, tensor.name,
         shape_text(tensor.shape), parameters_.config_source, shape_text(shape), source.rows.origin,
         source.columns ? "; " + source.columns->origin : "");
  }

  // Lists of skipped modules are loosely written, so a tensor's own type decides whether it is FP8.
  const StoredMatrices& open(const StoredTensor& tensor, const Source& source, int32_t count, int32_t rows) {
    const auto [entry, is_new] =
        matches_.stored.try_emplace(&tensor, tensor, count, rows, source.columns ? source.columns->size : 1);
    if (is_new && is_float8(tensor)) {
      entry->second.read_scales(
          tensors_,
          parameters_.quantization.layout_of(source.module).value_or(first_float8_scheme()->layout));
    }
    return entry->second;
  }

  Match match_fused(const StoredTensor& tensor, const Source& source) {
    const FusedPlace& place = source.fused;
    check(tensor, source, &place);
    const int32_t rows = source.rows.size;
    const HostMatrix expert = open(tensor, source, place.experts, rows * place.parts).matrix(place.expert);
    if (place.interleaved) return {&tensor, interleaved_part(as_stored(expert, source), place)};
    return {&tensor, slice(expert, {place.part * rows, rows}, {0, expert.columns}, tensor.name)};
  }

  Match match_float4(const StoredTensor& blocks, const Source& source) {
    if (!parameters_.quantization.float4()) {
      fail("{}: {} is MXFP4, but no quantization_config in {} says so", blocks.file, blocks.name,
           parameters_.config_source);
    }
    const FusedPlace& place = source.fused;
    const StoredTensor* exponents = find(place.name + "_scales");
    if (exponents == nullptr) fail("{}: there is {}, but no {}_scales", blocks.file, blocks.name, place.name);
    const int32_t rows = source.rows.size * place.parts;
    const int32_t columns = source.columns->size;
    check_shape(blocks, source, {place.experts, rows, columns / kFloat4Block, kFloat4Block / 2});
    check_shape(*exponents, source, {place.experts, rows, columns / kFloat4Block});
    if (checked_float4_.insert(&blocks).second) check_float4(blocks, *exponents);
    const HostMatrix all{.data = blocks.data,
                         .row_stride = columns,
                         .mapping = blocks.mapping,
                         .float4 = true,
                         .exponents = reinterpret_cast<const uint8_t*>(exponents->data)};
    KATYDID_CHECK(int64_t{place.experts} * rows <= INT32_MAX);
    const HostMatrix expert = slice(all, {place.expert * rows, rows}, {0, columns}, blocks.name);
    return {&blocks, interleaved_part(expert, place), exponents};
  }

  // As with FP8, the tensors decide for a module that the config leaves out.
  std::optional<StoredCodes> find_codes(const Source& source) {
    const Quantization& quantization = parameters_.quantization;
    if (source.module.empty() || quantization.schemes.empty()) return std::nullopt;
    const Scheme* named = quantization.scheme_of(source.module);
    const Scheme& scheme = named != nullptr ? *named : quantization.schemes.front();
    if (!scheme.codes) return std::nullopt;
    return StoredCodes::find(
        *scheme.codes,
        [&](std::string_view tensor) { return find(formatted("{}.{}", source.module, tensor)); },
        source.stored_rows(), source.columns->size);
  }

  Match match(const Source& source) {
    if (const std::optional<StoredCodes> codes = find_codes(source))
      return {.tensor = &codes->tensor(), .codes = codes};
    const StoredTensor* tensor = find(source.name);
    const StoredTensor* twin = find(source.tied_name);
    if (tensor == nullptr && twin == nullptr) {
      if (const StoredTensor* fused = find(source.fused.name)) return match_fused(*fused, source);
      if (const StoredTensor* blocks =
              source.fused.interleaved ? find(source.fused.name + "_blocks") : nullptr)
        return match_float4(*blocks, source);
      const LayerStack* stack = stack_of(source.name);
      fail("{} has no tensor {}, which {} calls for{}", tensors_.source(), source.name,
           parameters_.config_source, stack != nullptr ? " (" + stack->count.origin + ")" : "");
    }
    if (tensor == nullptr) std::swap(tensor, twin);
    check(*tensor, source);
    if (twin != nullptr) {
      check(*twin, source);
      if (!hold_same_values(*tensor, *twin, source)) {
        fail("{}: {} differs from {}, but {} ties them; set tie_word_embeddings to false to use both",
             twin->file, twin->name, tensor->name, parameters_.config_source);
      }
      Safetensors::release(*twin);
    }
    return {tensor, as_stored(open(*tensor, source, 1, source.stored_rows()).matrix(0), source)};
  }

  void check_order(const Matrix& matrix, const Match& match, const Match& first) const {
    const StoredTensor& tensor = *match.tensor;
    if (!matrix.reordered && !match.column_order().empty() &&
        !cuts_scattered_groups(matrix, parameters_.quantization)) {
      fail("{}: the groups of {} are scattered (act-order), but {} does not say so of it", tensor.file,
           tensor.name, parameters_.config_source);
    }
    if (std::ranges::equal(match.column_order(), first.column_order())) return;
    fail("{}: {} has another act-order than {}, but they run in one op", tensor.file, tensor.name,
         first.tensor->name);
  }

  void check_alike(const Matrix& matrix) const {
    const Matrix& leader = matrix.same_type_as != nullptr ? *matrix.same_type_as : matrix;
    const Match& first = matches_.of_source.at(&leader.sources.front());
    const Match& own_first = matches_.of_source.at(&matrix.sources.front());
    for (const Source& source : matrix.sources) {
      const Match& match = matches_.of_source.at(&source);
      const StoredTensor& tensor = *match.tensor;
      if (form_of(match) != form_of(own_first)) {
        fail("{}: {} is not quantised as {} is, but they run in one op", tensor.file, tensor.name,
             own_first.tensor->name);
      }
      check_order(matrix, match, own_first);
      if (stays_float8(match) == stays_float8(first)) continue;
      fail("{}: {} is {} and {} is {}, but weights that run in one op must all be FP8, or none", tensor.file,
           tensor.name, tensor.dtype, first.tensor->name, first.tensor->dtype);
    }
  }

  // Has the first matrix of an MLP, and its bias, give outputs in the order in which the second is cut.
  void sort_rows_for_cuts() {
    std::map<std::string, std::span<const int32_t>> orders_of_biases;
    const std::deque<Matrix>& matrices = parameters_.matrices;
    for (size_t index = 1; index < matrices.size(); ++index) {
      const Matrix& second = matrices[index];
      if (second.never_float8 || !cuts_scattered_groups(second, parameters_.quantization)) continue;
      for (const Source& source : matrices[index - 1].sources) {
        Match& match = matches_.of_source.at(&source);
        match.row_order = matches_.of_source.at(&second.sources.front()).column_order();
        orders_of_biases[source.module + ".bias"] = match.row_order;
        if (match.row_order.empty() || !stays_float8(match)) continue;
        fail("{}: {} is FP8, but {} does not say so of it, which several ranks need for act-order",
             match.tensor->file, match.tensor->name, parameters_.config_source);
      }
    }
    for (const Vector& vector : parameters_.vectors) {
      for (const Source& source : vector.sources) {
        if (const auto order = orders_of_biases.find(source.name); order != orders_of_biases.end())
          matches_.of_source.at(&source).row_order = order->second;
      }
    }
  }

  const LayerStack* stack_of(std::string_view name) const {
    for (const LayerStack& stack : parameters_.stacks) {
      if (without_prefix(name).starts_with(without_prefix(stack.prefix))) return &stack;
    }
    return nullptr;
  }

  int32_t index_in(const LayerStack& stack, std::string_view name) const {
    const std::string_view rest = without_prefix(name).substr(without_prefix(stack.prefix).size());
    int32_t index = 0;
    std::from_chars(rest.data(), rest.data() + rest.size(), index);
    return index;
  }

  // As opposed to something that training added beside it, such as a value head.
  bool belongs_to_model(std::string_view name) const {
    return name != without_prefix(name) ||
           std::any_of(matches_.of_source.begin(), matches_.of_source.end(), [&](const auto& match) {
             return first_component(without_prefix(match.first->name)) == first_component(name) ||
                    first_component(match.first->tied_name) == first_component(name);
           });
  }

  void check_unread() {
    std::vector<std::string> calibration;
    std::vector<std::string> strays;
    for (const std::string& name : tensors_.unread()) {
      if (ends_with_any(name, parameters_.ignored_endings)) continue;
      if (std::ranges::any_of(parameters_.ignored_prefixes,
                              [&](const std::string& prefix) { return name.starts_with(prefix); }))
        continue;
      if (!parameters_.quantization.method.empty() && ends_with_any(name, kCalibrationEndings)) {
        calibration.push_back(name);
        continue;
      }
      if (const LayerStack* stack = stack_of(name);
          stack != nullptr && index_in(*stack, name) >= stack->count.size) {
        if (stack->shortened_on_purpose || index_in(*stack, name) - stack->count.size < stack->unused)
          continue;
        fail("{} holds {}, but {} has {}", tensors_.read(name).file, name, parameters_.config_source,
             stack->count.origin);
      }
      if (parameters_.quantization.method == "gptq" && is_zero_bias(tensors_.read(name))) continue;
      if (belongs_to_model(name)) {
        fail("{} holds {}, which {} does not call for; leaving it out would change the answers",
             tensors_.read(name).file, name, parameters_.config_source);
      }
      strays.push_back(name);
    }
    if (parameters_.quiet) return;
    if (!calibration.empty()) {
      log_message(LogLevel::kInfo,
                  "Not using {} static scales, such as {}: activations are scaled as they come",
                  calibration.size(), calibration.front());
    }
    if (!strays.empty()) {
      log_message(LogLevel::kWarning,
                  "Ignoring {} tensors that are no part of the language model, such as {}", strays.size(),
                  strays.front());
    }
  }

  const Parameters& parameters_;
  Safetensors& tensors_;
  Matches matches_;
  std::set<const StoredTensor*> checked_float4_;
};

}  // namespace

HostMatrix Match::part(const Source& source, Range rows, UnpackedCodes& owner) const {
  const auto read = [&](Range stored_rows, UnpackedCodes& keeper) {
    return codes ? codes->unpack(stored_rows, source.kept_columns, keeper)
                 : slice(whole, stored_rows, source.kept_columns, source.name);
  };
  if (row_order.empty()) return read(rows, owner);
  const int32_t within = rows.first % source.rows.size;
  UnpackedCodes section;
  return gather_rows(read({rows.first - within, source.rows.size}, section),
                     row_order.subspan(within, rows.size), owner);
}

Matches match_tensors(const Parameters& parameters, Safetensors& tensors) {
  return Matcher(parameters, tensors).match_all();
}

}  // namespace katydid
