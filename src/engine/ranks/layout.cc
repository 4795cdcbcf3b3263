#include "engine/ranks/layout.h"

#include "base/alternatives.h"
#include "base/error.h"

namespace katydid {
namespace {

constexpr int32_t kMostRanks = 1024;

// "1, 2 or 4": the numbers up to `most` that suit.
template <typename Suits>
std::string choices(int32_t most, const Suits& suits) {
  std::set<int32_t> numbers;
  for (int32_t number = 1; number <= most; ++number) {
    if (suits(number)) numbers.insert(number);
  }
  return alternatives(numbers);
}

void check_size(const char* flag, int32_t size) {
  if (size < 1 || size > kMostRanks) fail("{} must be from 1 to {}, but is {}", flag, kMostRanks, size);
}

void check_groups(const char* what, int32_t groups, int32_t ranks) {
  if (ranks % groups == 0) return;
  fail("{} must divide --tp-size {}, whose ranks it groups, but is {}; it can be {}", what, ranks, groups,
       choices(ranks, [&](int32_t number) { return ranks % number == 0; }));
}

}  // namespace

void check_layout(const EngineOptions& options) {
  check_size("--tp-size", options.tp_size);
  check_size("--ep-size", options.ep_size);
  check_size("--dp-size", options.dp_size.value_or(1));
  check_size("--tp-size times --dp-size", all_ranks_of(options));
  check_groups("--ep-size", options.ep_size, options.tp_size);
  check_groups("with --enable-dp-attention, --dp-size", layout_of(options).attention_groups, options.tp_size);
  if (options.gpu_step < 0 || options.gpu_step > kMostRanks)
    fail("--gpu-id-step must be from 0 to {}, but is {}", kMostRanks, options.gpu_step);
}

void check_processes(const EngineOptions& options, int32_t processes, const char* launcher) {
  const int32_t ranks = all_ranks_of(options);
  // A process has whole copies of the model, or a part of one.
  const auto suits = [&](int32_t count) {
    const int32_t each = ranks / count;
    return ranks % count == 0 && (each % options.tp_size == 0 || options.tp_size % each == 0);
  };
  if (suits(processes)) return;
  if (ranks == 1) {
    fail("{} started {} processes, but there is only one rank; give --tp-size {} or --dp-size {}", launcher,
         processes, processes, processes);
  }
  fail("{} started {} processes, but the {} ranks of --tp-size {} and --dp-size {} can be shared only by {}",
       launcher, processes, ranks, options.tp_size, options.dp_size.value_or(1), choices(ranks, suits));
}

Layout layout_of(const EngineOptions& options) {
  return {.ranks = options.tp_size,
          .expert_groups = options.ep_size,
          .attention_groups = options.dp_attention ? options.dp_size.value_or(options.tp_size) : 1};
}

int32_t replicas_of(const EngineOptions& options) {
  return options.dp_attention ? 1 : options.dp_size.value_or(1);
}

std::string describe_layout(const EngineOptions& options) {
  const Layout layout = layout_of(options);
  std::string text = formatted("{} rank{}", layout.ranks, layout.ranks == 1 ? "" : "s");
  if (replicas_of(options) > 1) text = formatted("{} replicas of {}", replicas_of(options), text);
  if (layout.expert_groups > 1) text += formatted(", {} expert groups", layout.expert_groups);
  if (layout.attention_groups > 1) text += formatted(", {} attention groups", layout.attention_groups);
  return text;
}

}  // namespace katydid
