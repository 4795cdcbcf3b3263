#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/baseline.h"

// What the benchmarks of DeepSeek sparse attention (DSA) time, and how aiconfigurator's tables write it.

namespace katydid::bench {

struct DsaModel {
  std::string_view repository;
  std::string_view architecture;
  int32_t heads = 0;
  int32_t context = 0;
  std::string_view settings;  // the other members of config.json that bear on attention
};

// One attention layer as one GPU holds it.
struct DsaLayer {
  const DsaModel* model = nullptr;
  bool float8_weights = false;
  bool float8_cache = false;
  int32_t heads = 0;

  bool operator==(const DsaLayer&) const = default;
};

// A layer's work on equal sequences.
struct DsaCase {
  DsaLayer layer;
  int32_t batch = 0;
  int32_t past_tokens = 0;
  int32_t new_tokens = 1;

  // "GLM-5 gemm=fp8 kv=bf16 heads=8 batch=4 step=2048", and "isl=128" where there are several new tokens.
  std::string name() const;
};

// The rows of aiconfigurator's decode table for SGLang on an H200.
std::vector<DsaCase> decode_grid();

DsaCase read_dsa_case(const Baseline& table, const Baseline::Row& row);

// Where the cases are whose names match `filter`, or a seeded sample of those. Fails if there are none.
std::vector<size_t> choose_cases(const std::vector<DsaCase>& cases, std::string_view filter,
                                 std::optional<int32_t> sample);

// The lines of a decode table.
std::vector<std::string> decode_header();
std::vector<std::string> decode_cells(const DsaCase& timed, const std::string& device, double milliseconds);

}  // namespace katydid::bench
