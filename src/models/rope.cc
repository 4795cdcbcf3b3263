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

// A config in the old form may be overridden in the new one and the other way round, so both may be there.
std::optional<Config> scaling_section(const Config& config) {
  const bool old_form = config.is_overridden("rope_scaling") ||
                        (config.has("rope_scaling") && !config.is_overridden("rope_parameters"));
  return config.section(old_form ? "rope_scaling" : "rope_parameters");
}

double read_theta(const Config& config, double fallback) {
  if (!config.is_overridden("rope_theta")) {
    for (const std::optional<Config>& section :
         {scaling_section(config), config.section("rope_parameters")}) {
      if (section && section->has("rope_theta")) return section->positive("rope_theta");
    }
  }
  return config.positive("rope_theta", fallback);
}

void refuse_unsupported(const Config& settings) {
  if (settings.get<double>("partial_rotary_factor", 1) != 1) {
    settings.refuse("partial_rotary_factor", "must be 1 for this architecture");
  }
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (settings.has(layer_type))
      settings.refuse(layer_type, "sets RoPE by layer type, which is not supported");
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

}  // namespace

Rope read_rope(const Config& config, int32_t rotary_size, int32_t positions, double default_theta) {
  refuse_unsupported(config);
  const double theta = read_theta(config, default_theta);
  if (theta <= 1) config.refuse("rope_theta", "must be above 1");
  Rope rope{.context_limit = positions};
  for (int32_t channel = 0; channel < rotary_size; channel += 2) {
    rope.frequencies.push_back(
        static_cast<float>(std::pow(theta, -static_cast<double>(channel) / rotary_size)));
  }

  const std::optional<Config> scaling = scaling_section(config);
  if (!scaling) return rope;
  refuse_unsupported(*scaling);
  const std::string_view type_key = scaling->has("rope_type") ? "rope_type" : "type";
  if (!scaling->has(type_key) && scaling->has("factor")) scaling->refuse("rope_type", "is missing");
  const auto type = scaling->get<std::string>(type_key, "default");
  const double original_length = config.size(kOriginalLength, scaling->size(kOriginalLength, positions));
  if (type == "linear") {
    scale_linearly(rope, *scaling);
  } else if (type == "llama3") {
    scale_as_llama3(rope, *scaling, original_length);
  } else if (type == "yarn") {
    scale_as_yarn(rope, *scaling, original_length, theta);
  } else if (type != "default") {
    scaling->refuse(type_key,
                    formatted("is {}, but only default, linear, llama3 and yarn are supported", type));
  }
  if (type != "default") {
    const double factor = scaling->positive("factor", positions / original_length);
    rope.softmax_gain = std::pow(sharpening(factor, scaling->get<double>("mscale_all_dim", 0)), 2);
  }
  return rope;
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
