#include "backends/cuda/known_gpus.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <string>

#include "base/error.h"

namespace katydid {
namespace {

constexpr double kPcie4 = 32e9;
constexpr double kPcie5 = 64e9;

// Where one product's name is within another's, the longer comes first.
constexpr KnownGpu kGpus[] = {
    {"a10", "A10", 22.0, 600e9, kPcie4, 8, 6, 72, 1.695e9},
    {"a100", "A100", 79.2, 2039e9, 300e9, 8, 0, 108, 1.41e9},
    {"a100-40gb", "A100", 39.4, 1555e9, 300e9, 8, 0, 108, 1.41e9},
    {"l4", "L4", 22.0, 300e9, kPcie4, 8, 9, 58, 2.04e9},
    {"l40s", "L40S", 44.4, 864e9, kPcie4, 8, 9, 142, 2.52e9},
    {"rtx4090", "RTX 4090", 23.5, 1008e9, kPcie4, 8, 9, 128, 2.52e9, /*peer_access=*/false},
    {"h100-pcie", "H100 PCIe", 79.1, 2000e9, kPcie5, 9, 0, 114, 1.755e9},
    {"h100-nvl", "H100 NVL", 93.0, 3900e9, kPcie5, 9, 0, 132, 1.785e9},
    {"h100", "H100", 79.2, 3350e9, 450e9, 9, 0, 132, 1.98e9},
    {"h200", "H200", 139.8, 4800e9, 450e9, 9, 0, 132, 1.98e9},
    {"b200", "B200", 178.3, 8000e9, 900e9, 10, 0, 148, 1.965e9},
};

}  // namespace

const KnownGpu& gpu_named(std::string_view name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  std::string names;
  for (const KnownGpu& gpu : kGpus) {
    if (std::ranges::equal(gpu.name, name, {}, lower, lower)) return gpu;
    names += formatted("{}{}", names.empty() ? "" : ", ", gpu.name);
  }
  fail("--gpu {} is not known; these are: {}", name, names);
}

const KnownGpu* gpu_described_as(std::string_view description, size_t total_bytes) {
  std::string words = formatted(" {} ", description);
  std::ranges::replace(words, '-', ' ');
  for (const KnownGpu& gpu : kGpus) {
    const double size = static_cast<double>(total_bytes) / static_cast<double>(gpu.total_bytes());
    if (words.find(formatted(" {} ", gpu.product)) != std::string::npos && std::abs(size - 1) < 0.1)
      return &gpu;
  }
  return nullptr;
}

}  // namespace katydid
