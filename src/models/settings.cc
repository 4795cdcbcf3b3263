#include "models/settings.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace katydid {
namespace {

// Far beyond any real model, and small enough that stacked weights cannot overflow a 32-bit count of rows.
constexpr int32_t kMaxExtent = 1 << 24;
constexpr int32_t kMaxHeadSize = 256;

constexpr std::pair<std::string_view, Activation> kActivations[] = {
    {"silu", Activation::kSilu},
    {"swish", Activation::kSilu},
    {"gelu", Activation::kGeluErf},
    {"gelu_python", Activation::kGeluErf},
    {"gelu_new", Activation::kGeluTanh},
    {"gelu_fast", Activation::kGeluTanh},
    {"gelu_accurate", Activation::kGeluTanh},
    {"gelu_pytorch_tanh", Activation::kGeluTanh},
    {"gelu_python_tanh", Activation::kGeluTanh},
    {"relu", Activation::kRelu},
};

}  // namespace

Extent channels_of(const Config& config, const Extent& heads, const Extent& size) {
  std::string origin = formatted("{} times {}", heads.origin, size.origin);
  if (heads.size > kMaxExtent / size.size) fail("{}: {} is too large", config.source(), origin);
  return {heads.size * size.size, std::move(origin), size.size};
}

std::optional<std::string> read_layer_entry(const Config& config, std::string_view key, int32_t layer,
                                            const std::vector<std::string_view>& supported) {
  const auto entries = config.find<std::vector<std::string>>(key);
  if (!entries) return std::nullopt;
  if (layer >= std::ssize(*entries)) config.refuse(key, "is shorter than num_hidden_layers");
  const std::string& entry = (*entries)[layer];
  if (std::find(supported.begin(), supported.end(), entry) == supported.end())
    config.refuse(key, formatted("has {}, which is not supported", entry));
  return entry;
}

Extent read_extent(const Config& config, std::string_view key, int32_t fallback) {
  const int32_t size = config.size(key, fallback);
  if (size > kMaxExtent) config.refuse(key, formatted("must be at most {}", kMaxExtent));
  return {size, formatted("{} {}{}", key, size, config.has(key) ? "" : " by default")};
}

Activation read_activation(const Config& config, std::string_view key, std::string_view fallback) {
  const auto name = config.get<std::string>(key, std::string(fallback));
  for (const auto& [known, activation] : kActivations) {
    if (name == known) return activation;
  }
  config.refuse(key, formatted("is {}, but only silu, relu, gelu and gelu_new are supported", name));
}

Heads make_heads(const Config& config, const Extent& query, const Extent& key_value, const Extent& size) {
  if (size.size == 0 || size.size % 8 != 0 || size.size > kMaxHeadSize) {
    fail("{}: {} is not supported; heads must have a multiple of 8 channels, up to {}", config.source(),
         size.origin, kMaxHeadSize);
  }
  if (query.size % key_value.size != 0) {
    fail("{}: {} is not a multiple of {}", config.source(), query.origin, key_value.origin);
  }
  return {channels_of(config, query, size), channels_of(config, key_value, size), size};
}

Extent derived_head_size(const Extent& hidden, const Extent& query_heads) {
  const int32_t size = hidden.size / query_heads.size;
  return {size, formatted("a head size of {} ({} over {})", size, hidden.origin, query_heads.origin)};
}

}  // namespace katydid
