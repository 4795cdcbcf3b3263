#pragma once

#include <string>
#include <vector>

#include "bench/dsa/cases.h"

namespace katydid::bench {

// Two times of one case, in milliseconds.
struct DsaComparison {
  DsaCase timed;
  double peer = 0;
  double ours = 0;

  double speed_up() const { return peer / ours; }
};

// Geometric means of the speed-up, of all rows and by context, batch and heads, and then the worst rows.
std::string dsa_summary(std::vector<DsaComparison> rows);

struct ChartLabels {
  std::string peer;
  std::string peer_file;
  std::string device;
};

// An SVG image that needs no other file, of decode times by batch size and by context.
std::string dsa_chart(const std::vector<DsaComparison>& rows, const ChartLabels& labels);

}  // namespace katydid::bench
