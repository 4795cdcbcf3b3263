#include "models/matching.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/log.h"

namespace katydid {
namespace {

std::string shape_text(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += formatted("{}{}", text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

std::string_view first_component(std::string_view name) { return name.substr(0, name.find('.')); }

bool hold_same_values(const StoredTensor& first, const StoredTensor& second) {
  const DType first_type = first.float_type();
  const DType second_type = second.float_type();
  if (first_type == second_type) return std::memcmp(first.data, second.data, first.bytes) == 0;
  const auto elements = static_cast<int64_t>(first.bytes / size_of(first_type));
  for (int64_t index = 0; index < elements; ++index) {
    if (load_element(first.data, first_type, index) != load_element(second.data, second_type, index))
      return false;
  }
  return true;
}

class Matcher {
 public:
  Matcher(const Parameters& parameters, Safetensors& tensors) : parameters_(parameters), tensors_(tensors) {}

  Matches match_all() && {
    for (const Matrix& matrix : parameters_.matrices) {
      for (const Source& source : matrix.sources) matches_[&source] = &match(source);
    }
    for (const Vector& vector : parameters_.vectors) {
      for (const Source& source : vector.sources) matches_[&source] = &match(source);
    }
    check_unread();
    return std::move(matches_);
  }

 private:
  std::string_view without_prefix(std::string_view name) const {
    return name.substr(name.starts_with(parameters_.optional_prefix) ? parameters_.optional_prefix.size()
                                                                     : 0);
  }

  const StoredTensor* find(std::string_view name, const Source& source) {
    if (!tensors_.contains(name)) name = without_prefix(name);
    if (!tensors_.contains(name)) return nullptr;
    const StoredTensor& tensor = tensors_.read(name);
    tensor.float_type();  // a quantised tensor's shape is wrong too, but its type says more
    check_shape(tensor, source);
    return &tensor;
  }

  void check_shape(const StoredTensor& tensor, const Source& source) const {
    std::vector<int64_t> shape{int64_t{source.rows.size} * source.sections};
    if (source.columns) shape.insert(source.transposed ? shape.begin() : shape.end(), source.columns->size);
    if (tensor.shape == shape) return;
    fail("{}: {} has shape {}, but {} calls for {} ({}{})", tensor.file, tensor.name,
         shape_text(tensor.shape), parameters_.config_source, shape_text(shape), source.rows.origin,
         source.columns ? "; " + source.columns->origin : "");
  }

  const StoredTensor& match(const Source& source) {
    const StoredTensor* tensor = find(source.name, source);
    const StoredTensor* twin = source.tied_name.empty() ? nullptr : find(source.tied_name, source);
    if (tensor == nullptr && twin == nullptr) {
      const LayerStack* stack = stack_of(source.name);
      fail("{} has no tensor {}, which {} calls for{}", tensors_.source(), source.name,
           parameters_.config_source, stack != nullptr ? " (" + stack->count.origin + ")" : "");
    }
    if (tensor != nullptr && twin != nullptr) {
      if (!hold_same_values(*tensor, *twin)) {
        fail("{}: {} differs from {}, but {} ties them; set tie_word_embeddings to false to use both",
             twin->file, twin->name, tensor->name, parameters_.config_source);
      }
      Safetensors::release(*twin);
    }
    return tensor != nullptr ? *tensor : *twin;
  }

  const LayerStack* stack_of(std::string_view name) const {
    for (const LayerStack& stack : parameters_.stacks) {
      if (without_prefix(name).starts_with(without_prefix(stack.prefix))) return &stack;
    }
    return nullptr;
  }

  bool lies_beyond(const LayerStack& stack, std::string_view name) const {
    const std::string_view rest = without_prefix(name).substr(without_prefix(stack.prefix).size());
    int32_t index = 0;
    std::from_chars(rest.data(), rest.data() + rest.size(), index);
    return index >= stack.count.size;
  }

  // As opposed to something that training added beside it, such as a value head.
  bool belongs_to_model(std::string_view name) const {
    return name != without_prefix(name) ||
           std::any_of(matches_.begin(), matches_.end(), [&](const auto& match) {
             return first_component(without_prefix(match.first->name)) == first_component(name) ||
                    first_component(match.first->tied_name) == first_component(name);
           });
  }

  void check_unread() {
    const std::vector<std::string>& endings = parameters_.ignored_endings;
    std::vector<std::string> strays;
    for (const std::string& name : tensors_.unread()) {
      if (std::any_of(endings.begin(), endings.end(),
                      [&](const auto& ending) { return name.ends_with(ending); })) {
        continue;
      }
      if (const LayerStack* stack = stack_of(name); stack != nullptr && lies_beyond(*stack, name)) {
        if (stack->shortened_on_purpose) continue;
        fail("{} holds {}, but {} has {}", tensors_.read(name).file, name, parameters_.config_source,
             stack->count.origin);
      }
      if (belongs_to_model(name)) {
        fail("{} holds {}, which {} does not call for; leaving it out would change the answers",
             tensors_.read(name).file, name, parameters_.config_source);
      }
      strays.push_back(name);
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
};

}  // namespace

Matches match_tensors(const Parameters& parameters, Safetensors& tensors) {
  return Matcher(parameters, tensors).match_all();
}

}  // namespace katydid
