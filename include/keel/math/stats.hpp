#pragma once

// A released include path. It offers no public name.

#include <keel/math/detail/step/stats.hpp>
