#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <vector>

#include "backends/cuda/library/library.h"
#include "python/native/ops/exchange.h"

namespace katydid::python {

// Reads one call's Python arguments for the kernel library, and keeps their memory until the call ends. The
// first tensor decides the GPU, and its framework the stream and where a workspace comes from.
class TensorCall final : public cuda::library::Caller {
 public:
  using Argument = cuda::library::Argument;

  TensorCall(nanobind::handle stream, nanobind::handle workspace);

  Argument input(const char* name, nanobind::handle tensor) { return read(name, tensor, false); }
  Argument output(const char* name, nanobind::handle tensor) { return read(name, tensor, true); }
  Argument optional(const char* name, nanobind::handle tensor);
  cuda::library::Operand operand(const char* name, const char* scales_name, nanobind::handle value,
                                 bool written = false);
  cuda::library::Setting setting(const char* name, nanobind::handle value);

  // Calls the library without the GIL, since a launch waits when the GPU's queue is full.
  template <typename Function, typename... Arguments>
  void run(Function function, const Arguments&... arguments) {
    read_workspace();
    const nanobind::gil_scoped_release release;
    function(*this, arguments...);
  }

  int32_t device() const override { return device_; }
  void* stream() const override { return stream_.value_or(nullptr); }
  bool allocates_workspace() const override { return !workspace_.given && lender_ != nullptr; }
  void* workspace(size_t bytes) override;

 private:
  struct Release {
    void operator()(DLManagedTensorVersioned* tensor) const;
  };

  Argument read(const char* name, nanobind::handle tensor, bool written);
  DLTensor view_through_capsule(const char* name, nanobind::handle tensor, bool written);
  void place(const char* name, DLDevice device, const Exchange* exchange);
  void read_workspace();

  std::optional<void*> stream_;
  nanobind::handle workspace_object_;
  Argument workspace_;
  const char* first_name_ = nullptr;
  int32_t device_ = 0;
  const Exchange* lender_ = nullptr;  // only if the stream is its current one
  std::vector<nanobind::object> capsules_;
  std::unique_ptr<DLManagedTensorVersioned, Release> borrowed_;
};

// Each throws an InvalidRequest that names the argument.
double real_number(const char* name, nanobind::handle value);
int64_t whole_number(const char* name, nanobind::handle value);

}  // namespace katydid::python
