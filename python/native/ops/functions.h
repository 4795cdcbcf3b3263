#pragma once

#include <nanobind/nanobind.h>

namespace katydid::python {

// Adds what python/katydid/ops.py calls.
void define_ops(nanobind::module_& module);

}  // namespace katydid::python
