// Code that docs/kernels.md shows. Its functions are inline, so it is checked but makes no code.

#include <cstdint>
#include <vector>

#include <keel/layers.hpp>

namespace manual {

inline void attend_packed(float* scores, std::int32_t* positions, std::int64_t heads) {
  // [packed]
  // Two samples of 1,024 tokens, with documents of 300, 724, 1,000 and 24.
  keel::AttentionShape const shape{2, heads, 1024, 1024};
  std::vector<std::int32_t> const offsets{0, 300, 1024, 2024, 2048};
  keel::Mask const mask = keel::Mask::documents(offsets) & keel::Mask::sliding_window(256);
  keel::position_ids(keel::Cpu{}, positions, shape, mask);  // 0 to 299, 0 to 723, and so on.
  keel::masked_softmax(keel::Cpu{}, scores, scores, shape, mask, 0.125);
  // [end]
}

}  // namespace manual
