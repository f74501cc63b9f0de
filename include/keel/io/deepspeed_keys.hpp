#pragma once

// A released include path. It offers no public name.

#include <keel/io/detail/deepspeed/keys.hpp>
