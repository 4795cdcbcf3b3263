#pragma once

#include <string>
#include <vector>

#include "bench/profile/tracer.h"

namespace katydid::bench {

// What was measured of one case.
struct CaseProfile {
  std::string name;
  Batch batch;
  Batch attended;                         // the part of it that is the rank's attention group's
  double plain_microseconds = 0;          // for a step, with nothing watching
  std::vector<std::vector<Slice>> steps;  // each time that it was traced
};

double median(std::vector<double> values);

// A line for each op and shape, the dearest first, and under it one for each of its kernels.
std::string profile_table(const CaseProfile& profile);

// Chrome's JSON format, which Perfetto opens. Each case is a process.
std::string trace_json(const std::vector<CaseProfile>& profiles);

}  // namespace katydid::bench
