#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "katydid/error.h"

namespace katydid {

// Limits what xgrammar does on this thread, for as long as it exists. Past a limit, xgrammar's next
// allocation throws Error.
class Supervision {
 public:
  // Of this thread's own processor time, so that a busy machine refuses no more than an idle one.
  explicit Supervision(double seconds);
  ~Supervision();
  Supervision(const Supervision&) = delete;
  Supervision& operator=(const Supervision&) = delete;

  // Throws Error if this thread is supervised and past a limit. For loops of our own that can run long.
  static void check();

  double spent_seconds() const;
  // xgrammar warns, and goes on, where it leaves out part of what it was asked for. This is the first such
  // warning, or empty.
  const std::string& warning() const { return warning_; }

  // For the functions that stand in for xgrammar's own.
  void note_allocation(size_t bytes);
  void note_warning(const std::string& message);

 private:
  void check_limits(size_t new_bytes);

  double limit_seconds_;
  double start_seconds_;
  int64_t start_faults_ = -1;  // not read until there is cause
  size_t unchecked_bytes_ = 0;
  bool stopped_ = false;
  std::string warning_;
};

// xgrammar recurses as deeply as its input nests or its rules chain. This runs `work` on a stack that has
// room for the largest constraint, and rethrows what it throws.
void run_on_deep_stack(const std::function<void()>& work);

}  // namespace katydid
