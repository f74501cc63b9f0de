#include <nanobind/nanobind.h>
#include <nanobind/stl/unique_ptr.h>

#include <memory>

#include "casts.hpp"
#include "kernels.hpp"

namespace keel::python {
std::unique_ptr<Kernels> cuda_kernels();
std::unique_ptr<Casts> cuda_casts();
}  // namespace keel::python

NB_MODULE(_cuda, module) {  // NOLINT(performance-unnecessary-value-param)
  nanobind::module_::import_("keel_torch._core");
  module.def("kernels", &keel::python::cuda_kernels, "The kernels for the current device.");
  module.def("casts", &keel::python::cuda_casts, "Casts on whichever device is current.");
}
