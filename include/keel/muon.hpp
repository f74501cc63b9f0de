#pragma once

// `Muon` on the CPU. It needs CBLAS: link keel::muon.

#include <keel/cpu/detail/cblas_products.hpp>
#include <keel/policy/muon.hpp>
