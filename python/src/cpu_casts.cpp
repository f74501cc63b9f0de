#include <keel/quantize.hpp>

#include "casts_on.hpp"

namespace keel::python {
namespace {

Cpu on_threads(std::uintptr_t threads) { return {static_cast<int>(threads)}; }

}  // namespace

std::unique_ptr<Casts> cpu_casts() { return std::make_unique<CastsOn<Cpu, on_threads>>(); }

}  // namespace keel::python
