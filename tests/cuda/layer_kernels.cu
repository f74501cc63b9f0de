// Every layer kernel, for check_kernels.py: in fp32, whose rows take the most registers, and in the
// mixture that models use.

#include <cstdint>

#include <keel/layers.cuh>

namespace {

/// `Wide` is the type of the residual stream and of log-probabilities.
template <keel::Element T, keel::Element Wide>
void enqueue_all(keel::Cuda cuda, T* t, Wide* wide, std::int32_t* ids) {
  keel::Mask const mask = keel::Mask::causal();
  keel::masked_softmax(cuda, t, wide, {}, mask, 1);
  keel::masked_softmax_backward(cuda, wide, t, t, {}, mask, 1);
  keel::layer_norm(cuda, t, wide, t, t, {}, 1);
  keel::layer_norm_backward(cuda, wide, t, t, t, wide, t, {}, 1);
  keel::rms_norm(cuda, t, wide, t, {}, 1);
  keel::rms_norm_backward(cuda, wide, t, t, wide, t, {}, 1);
  keel::log_softmax(cuda, wide, t, {});
  keel::log_softmax_backward(cuda, t, wide, wide, {});
  keel::cross_entropy(cuda, t, t, ids, {});
}

}  // namespace

void instantiate(keel::Cuda cuda) {
  keel::position_ids(cuda, nullptr, {}, keel::Mask::causal());
  enqueue_all<float, float>(cuda, nullptr, nullptr, nullptr);
  enqueue_all<keel::bfloat16, float>(cuda, nullptr, nullptr, nullptr);
}
