#pragma once

// A released include path. It offers no public name.

#include <keel/cuda/detail/launch.cuh>
