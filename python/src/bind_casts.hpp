#pragma once

#include <nanobind/nanobind.h>

namespace keel::python {

void bind_casts(nanobind::module_& module);

}  // namespace keel::python
