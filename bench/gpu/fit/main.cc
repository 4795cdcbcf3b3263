// Fits the constants of the GEMM cost model to files that `katydid bench kernels --all-tilings` wrote. Needs
// no GPU.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <exception>
#include <map>
#include <vector>

#include "backends/cuda/hopper/tiling_chooser.h"
#include "base/format.h"
#include "bench/gpu/gemm_case.h"

namespace katydid::bench {
namespace {

using cuda::hopper::Machine;
using cuda::hopper::Tiling;
using cuda::hopper::TilingCosts;

constexpr int32_t kRounds = 12000;
// A tiling this much slower than the best only has to be told from it, which others like it already ensure.
constexpr double kHopeless = 1.6;
// Makes one choice that loses 10% count for as much as six that lose 3%.
constexpr double kBadChoice = 20;

// Every tiling of one GEMM, timed one way.
struct Contest {
  std::string name;
  Machine machine;
  cuda::Gemm gemm;
  std::vector<std::pair<Tiling, double>> times;
  double best = INFINITY;
};

void read_contests(const std::string& path, const std::string& column, std::vector<Contest>& contests) {
  const Baseline file(path);
  if (!file.has_column(column)) return;
  std::vector<Tiling> tilings;
  for (const Baseline::Row& row : file.rows("")) {
    const std::optional<GemmCase> shape = read_case(file, row);
    if (!shape) file.refuse(row, "this is no GEMM");
    const std::string name =
        formatted("{} {} {} {}", path, column, file.text(row, "op"), file.text(row, "shape"));
    if (contests.empty() || contests.back().name != name) {
      std::map<std::string, int32_t> facts = file.sizes(row, "machine");
      Machine machine;
      machine.bytes_per_microsecond = facts["bytes_per_microsecond"];
      for (int32_t cluster = 1; cluster <= cuda::kMostSplits; ++cluster)
        machine.resident_blocks[cluster] = facts[formatted("cluster{}", cluster)];
      contests.push_back({name, machine, outline(*shape)});
      tilings = possible_tilings(machine, contests.back().gemm);
    }
    const auto tiling = std::ranges::find(tilings, file.text(row, "tiling"), &Tiling::name);
    if (tiling == tilings.end()) file.refuse(row, "this build has no such tiling");
    contests.back().times.emplace_back(*tiling, file.number(row, column));
    contests.back().best = std::min(contests.back().best, file.number(row, column));
  }
}

// The logarithm of the time lost by choosing with these costs. With `softness`, near choices count too, which
// gives the search a slope, and a little of the estimates' own error keeps the constants meaningful.
double loss(const TilingCosts& costs, const Contest& contest, double softness) {
  std::vector<double> estimates;
  estimates.reserve(contest.times.size());
  for (const auto& [tiling, time] : contest.times)
    estimates.push_back(estimated_microseconds(costs, contest.machine, contest.gemm, tiling));
  const auto chosen = static_cast<size_t>(std::ranges::min_element(estimates) - estimates.begin());
  if (softness == 0) return std::log(contest.times[chosen].second / contest.best);
  double total = 0;
  double lost = 0;
  for (size_t index = 0; index < estimates.size(); ++index) {
    const double excess = (estimates[index] / estimates[chosen] - 1) / softness;
    const double weight = excess < 10 ? std::exp(-excess) : 0;
    total += weight;
    lost += weight * contest.times[index].second;
  }
  const double regret = std::log(lost / total / contest.best);
  return regret + kBadChoice * regret * regret +
         0.3 * std::pow(std::log(estimates[chosen] / contest.times[chosen].second), 2);
}

double mean_loss(const TilingCosts& costs, const std::vector<Contest>& contests, double softness) {
  double total = 0;
  for (const Contest& contest : contests) total += loss(costs, contest, softness);
  return total / static_cast<double>(contests.size());
}

using Constants = std::array<double, sizeof(TilingCosts) / sizeof(double)>;

// From the present constants, scales a few at a time and keeps what helps.
TilingCosts fit(std::vector<Contest> contests) {
  constexpr double kSoftness = 0.008;
  for (Contest& contest : contests)
    std::erase_if(contest.times, [&](const auto& each) { return each.second > kHopeless * contest.best; });
  TilingCosts best;
  double least = mean_loss(best, contests, kSoftness);
  for (int32_t round = 0; round < kRounds; ++round) {
    auto constants = std::bit_cast<Constants>(best);
    for (int32_t change = 0; change <= round % 3; ++change)
      constants[random_bits(round, change) % constants.size()] *=
          std::exp(std::pow(random_signed(round, 3 + change), 3));
    const auto tried = std::bit_cast<TilingCosts>(constants);
    if (const double lost = mean_loss(tried, contests, kSoftness); lost < least) {
      least = lost;
      best = tried;
    }
  }
  return best;
}

void report(const std::vector<Contest>& contests, const TilingCosts& fitted) {
  for (const Contest& contest : contests)
    std::puts(formatted("{}: best {:.2f} us, chosen {:.2f}", contest.name, contest.best,
                        contest.best * std::exp(loss(fitted, contest, 0)))
                  .c_str());
  std::puts(formatted("The choice loses {:.1f}% with the present constants, and {:.1f}% with these, in the "
                      "order of TilingCosts:",
                      100 * std::expm1(mean_loss({}, contests, 0)),
                      100 * std::expm1(mean_loss(fitted, contests, 0)))
                .c_str());
  for (const double constant : std::bit_cast<Constants>(fitted))
    std::puts(formatted("{:.3g}", constant).c_str());
}

}  // namespace
}  // namespace katydid::bench

int main(int count, char** arguments) try {
  if (count < 2) {
    std::fputs("Usage: fit-tilings FILE...\n", stderr);
    return 2;
  }
  std::vector<katydid::bench::Contest> contests;
  for (int index = 1; index < count; ++index) {
    for (const char* column : {"us", "apart_us"})
      katydid::bench::read_contests(arguments[index], column, contests);
  }
  katydid::bench::report(contests, katydid::bench::fit(contests));
  return 0;
} catch (const std::exception& error) {
  std::fputs(katydid::formatted("fit-tilings: {}\n", error.what()).c_str(), stderr);
  return 1;
}
