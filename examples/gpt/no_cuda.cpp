#include <stdexcept>

#include "options.hpp"

namespace gpt {

constexpr char const* no_cuda = "--device cuda needs a build that found nvcc and cuBLAS";

int train_on_cuda(TrainOptions const& /*options*/) { throw std::runtime_error(no_cuda); }
int generate_on_cuda(GenerateOptions const& /*options*/) { throw std::runtime_error(no_cuda); }

}  // namespace gpt
