#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/format.h"
#include "checkpoint/config.h"

namespace katydid {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr std::string_view kOriginalLength = "original_max_position_embeddings";
constexpr std::string_view kFraction = "partial_rotary_factor";
constexpr std::string_view kFullLayers = "full_attention";
constexpr std::string_view kSlidingLayers = "sliding_attention";

// A config in the old form may be overridden in the new one and the other way round, so both may be there.
std::optional<Config> scaling_section(const Config& config) {
  const bool old_form = config.is_overridden("rope_scaling") ||
                        (config.has("rope_scaling") && !config.is_overridden("rope_parameters"));
  return config.section(old_form ? "rope_scaling" : "rope_parameters");
}

// A setting that may be in one of the sections or beside them.
double read_setting(const Config& config, std::string_view key,
                    const std::vector<std::optional<Config>>& sections, double fallback,
                    std::string_view key_in_section = {}) {
  if (key_in_section.empty()) key_in_section = key;
  if (!config.is_overridden(key)) {
    for (const std::optional<Config>& section : sections) {
      if (section && section->has(key_in_section)) return section->positive(key_in_section);
    }
  }
  return config.positive(key, fallback);
}

void refuse_partial_rotation(const Config& settings) {
  if (settings.get<double>(kFraction, 1) != 1) settings.refuse(kFraction, "must be 1 for this architecture");
}

void refuse_layer_types(const Config& settings) {
  for (const std::string_view layer_type : {kFullLayers, kSlidingLayers}) {
    if (settings.has(layer_type))
      settings.refuse(layer_type, "sets RoPE by layer type, which is not supported for this architecture");
  }
}

// Moves a frequency `weight` of the way to being `factor` times slower.
void slow_down(float& frequency, double factor, double weight) {
  frequency = static_cast<float>(std::lerp(frequency, frequency / factor, std::clamp(weight, 0.0, 1.0)));
}

void extend_context(Rope& rope, double length) {
  rope.context_limit = static_cast<int32_t>(
      std::clamp<double>(length, rope.context_limit, std::numeric_limits<int32_t>::max()));
}

void scale_linearly(Rope& rope, const Config& scaling) {
  const double factor = scaling.positive("factor");
  for (float& frequency : rope.frequencies) slow_down(frequency, factor, 1);
  extend_context(rope, rope.context_limit * factor);
}

// Pairs that turn few times within the original length are slowed, and those that turn often are not.
void scale_as_llama3(Rope& rope, const Config& scaling, double original_length) {
  const double factor = scaling.positive("factor");
  const double few_turns = scaling.positive("low_freq_factor");
  const double many_turns = scaling.positive("high_freq_factor");
  if (many_turns < few_turns) scaling.refuse("high_freq_factor", "must not be below low_freq_factor");
  for (float& frequency : rope.frequencies) {
    const double turns = original_length * frequency / kTurn;
    slow_down(frequency, factor, turns <= few_turns ? 1 : (many_turns - turns) / (many_turns - few_turns));
  }
}

double sharpening(double factor, double weight) {
  return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
}

double yarn_magnitude(const Config& scaling, double factor) {
  const double own = scaling.get<double>("mscale", 0);
  const double shared = scaling.get<double>("mscale_all_dim", 0);
  const double derived =
      own != 0 && shared != 0 ? sharpening(factor, own) / sharpening(factor, shared) : sharpening(factor, 1);
  return scaling.positive("attention_factor", derived);
}

// As llama3, but the blend is linear in the pair's index, and attention is sharpened to make up for it.
void scale_as_yarn(Rope& rope, const Config& scaling, double original_length, double theta) {
  const double factor = scaling.positive("factor", rope.context_limit / original_length);
  const auto pair_that_turns = [&](std::string_view key, double fallback) {
    const double turns = scaling.get<double>(key, 0) == 0 ? fallback : scaling.positive(key);
    return rope.rotary_size() * std::log(original_length / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_that_turns("beta_fast", 32);
  double last = pair_that_turns("beta_slow", 1);
  if (scaling.get<bool>("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min<double>(last, rope.rotary_size() - 1);
  const double width = last == first ? 0.001 : last - first;
  for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
    slow_down(rope.frequencies[pair], factor, (static_cast<double>(pair) - first) / width);
  }
  rope.magnitude = yarn_magnitude(scaling, factor);
  extend_context(rope, original_length * factor);
}

std::vector<float> slowed_by(std::vector<float> frequencies, const Config& scaling, std::string_view key) {
  const auto factors = scaling.get<std::vector<float>>(key);
  if (factors.size() != frequencies.size())
    scaling.refuse(key,
                   formatted("has {} factors for {} pairs of channels", factors.size(), frequencies.size()));
  for (size_t pair = 0; pair < factors.size(); ++pair) {
    if (!std::isnormal(factors[pair]) || factors[pair] < 0)
      scaling.refuse(key, "must hold finite numbers above 0");
    frequencies[pair] /= factors[pair];
  }
  return frequencies;
}

// Every pair has one factor for sequences within the original length, and another for longer ones.
void scale_as_longrope(Rope& rope, const Config& scaling, double original_length) {
  for (const char* key : {"short_mscale", "long_mscale"}) {
    if (scaling.has(key)) scaling.refuse(key, "is not supported");
  }
  rope.long_frequencies = slowed_by(rope.frequencies, scaling, "long_factor");
  rope.frequencies = slowed_by(rope.frequencies, scaling, "short_factor");
  if (rope.long_frequencies == rope.frequencies) rope.long_frequencies.clear();
  rope.short_context = static_cast<int32_t>(original_length);
  if (rope.short_context < 2) scaling.refuse(kOriginalLength, "must be at least 2");
  const double factor = scaling.positive("factor", rope.context_limit / original_length);
  rope.magnitude = scaling.positive(
      "attention_factor", factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(original_length)));
}

Rope scaled_rope(const Config& config, const std::optional<Config>& scaling, int32_t rotary_size,
                 int32_t positions, const RopeDefaults& settled) {
  const double theta = settled.theta;
  if (theta <= 1) config.refuse("rope_theta", "must be above 1");
  Rope rope{.context_limit = positions};
  for (int32_t channel = 0; channel < rotary_size; channel += 2) {
    rope.frequencies.push_back(
        static_cast<float>(std::pow(theta, -static_cast<double>(channel) / rotary_size)));
  }
  if (!settled.rotary_fraction) refuse_partial_rotation(config);
  if (!scaling) return rope;
  if (!settled.rotary_fraction) refuse_partial_rotation(*scaling);
  refuse_layer_types(*scaling);
  const std::string_view type_key = scaling->has("rope_type") ? "rope_type" : "type";
  if (!scaling->has(type_key) && scaling->has("factor")) scaling->refuse("rope_type", "is missing");
  const auto type = scaling->get<std::string>(type_key, "default");
  const double original_length = config.size(
      kOriginalLength, settled.original_positions.value_or(scaling->size(kOriginalLength, positions)));
  if (type == "linear") {
    scale_linearly(rope, *scaling);
  } else if (type == "llama3") {
    scale_as_llama3(rope, *scaling, original_length);
  } else if (type == "longrope" || type == "su" || (type == "yarn" && scaling->has("long_factor"))) {
    scale_as_longrope(rope, *scaling, original_length);  // the other two are what the first Phi-3 called it
  } else if (type == "yarn") {
    scale_as_yarn(rope, *scaling, original_length, theta);
  } else if (type != "default") {
    scaling->refuse(
        type_key,
        formatted("is {}, but only default, linear, llama3, yarn and longrope are supported", type));
  }
  if (type != "default") {
    const double factor = scaling->positive("factor", positions / original_length);
    rope.softmax_gain = std::pow(sharpening(factor, scaling->get<double>("mscale_all_dim", 0)), 2);
  }
  return rope;
}

}  // namespace

Rope read_rope(const Config& config, int32_t head_size, int32_t positions, const RopeDefaults& defaults) {
  refuse_layer_types(config);
  std::optional<Config> scaling = scaling_section(config);
  const std::vector sections{scaling, config.section("rope_parameters")};
  if (!scaling && !defaults.scaling.empty()) scaling = Config::from_text(defaults.scaling, config.source());
  RopeDefaults settled = defaults;
  settled.theta = read_setting(config, "rope_theta", sections, defaults.theta);
  if (!defaults.rotary_fraction) return scaled_rope(config, scaling, head_size, positions, settled);

  const double fraction = read_setting(config, kFraction, sections, *defaults.rotary_fraction);
  const auto size = static_cast<int32_t>(head_size * std::min(fraction, 1.0));
  if (fraction > 1 || size == 0 || size % 2 != 0)
    config.refuse(kFraction, formatted("is {}, which must leave an even number of a head's {} channels",
                                       fraction, head_size));
  return scaled_rope(config, scaling, size, positions, settled);
}

Rope read_rope_of_layers(const Config& config, bool sliding, int32_t head_size, int32_t positions,
                         double default_theta) {
  std::optional<Config> own;
  if (const std::optional<Config> types = config.section("rope_parameters")) {
    for (const std::string& key : types->keys()) {
      if (key != kFullLayers && key != kSlidingLayers)
        types->refuse(key, "must be within full_attention or sliding_attention");
    }
    own = types->section(sliding ? kSlidingLayers : kFullLayers);
  }
  const std::optional<Config> scaling =
      !sliding && config.has("rope_scaling") ? config.section("rope_scaling") : own;
  const double theta = read_setting(config, sliding ? "rope_local_base_freq" : "rope_theta", {scaling, own},
                                    default_theta, "rope_theta");
  return scaled_rope(config, scaling, head_size, positions, {.theta = theta});
}

void fill_rotary_table(const Rope& rope, int32_t first_position, std::span<float> rows) {
  // Each row is the one before it turned by one step. In double precision that drifts by far less than a
  // float can show, and it is many times faster than a sine and a cosine for each entry.
  struct Pair {
    double cosine, sine, step_cosine, step_sine;
  };
  std::vector<Pair> pairs;
  for (const double frequency : rope.frequencies) {
    const double angle = first_position * frequency;
    pairs.push_back({rope.magnitude * std::cos(angle), rope.magnitude * std::sin(angle), std::cos(frequency),
                     std::sin(frequency)});
  }
  for (size_t index = 0; index < rows.size();) {
    for (Pair& pair : pairs) {
      rows[index++] = static_cast<float>(pair.cosine);
      rows[index++] = static_cast<float>(pair.sine);
      const double cosine = pair.cosine * pair.step_cosine - pair.sine * pair.step_sine;
      pair.sine = pair.sine * pair.step_cosine + pair.cosine * pair.step_sine;
      pair.cosine = cosine;
    }
  }
}

}  // namespace katydid
