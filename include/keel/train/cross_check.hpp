#pragma once

// A released include path.

#include <keel/cpu/backend.hpp>
#include <keel/train/difference.hpp>
#include <keel/train/step.hpp>
