#include <algorithm>

#include "support/model.hpp"

namespace test {

using Bytes = keel::detail::Buffer<Backend>;

Bytes filled(std::int64_t count, half value) {
  Bytes memory(device(), static_cast<std::size_t>(count) * 2, keel::detail::Lifetime::state);
  std::vector<half> const block(1 << 24, value);
  for (std::int64_t at = 0; at < count; at += std::ssize(block)) {
    device().upload(static_cast<half*>(memory.data()) + at, block.data(),
                    static_cast<std::size_t>(std::min(std::ssize(block), count - at)) * 2);
  }
  return memory;
}

TEST_CASE("every weight of a tensor past 2^31 elements moves", "[large]") {
  need_gib(18);
  constexpr std::int64_t count = (std::int64_t{1} << 31) + 17;
  Bytes const weights = filled(count, 1);
  Bytes const grads = filled(count, 1);
  auto* const w = static_cast<half*>(weights.data());
  keel::Parameters<half> params;
  params.add("w", w, static_cast<half*>(grads.data()), count);
  Plain<half, keel::Sgd> opt{backend(), params, keel::Sgd{.lr = 0.1}};
  check_near(opt.step().grad_norm, std::sqrt(static_cast<double>(count)), 1e-12);
  for (std::int64_t const index : {std::int64_t{0}, count - 17, count - 1}) {
    CHECK(keel::detail::fetch(device(), w + index).bits == half(0.9F).bits);
  }
}

TEST_CASE("kernels reach past 2^32 elements", "[large]") {
  need_gib(18);
  constexpr std::int64_t count = (std::int64_t{1} << 32) + 4099;
  Bytes const source = filled(count, 0.5);
  Bytes const target(device(), source.bytes(), keel::detail::Lifetime::state);
  auto* const from = static_cast<half*>(source.data());
  auto* const to = static_cast<bfloat16*>(target.data());
  check_near(keel::grad_stats(backend(), from, count).norm, std::sqrt(count * 0.25), 1e-12);

  half const fault = infinity();
  device().upload(from + count - 2, &fault, sizeof fault);
  keel::cast(backend(), to, from, count);
  keel::GradStats const stats = keel::grad_stats(backend(), to, count);
  CHECK(stats.non_finite == 1);
  CHECK(stats.first_non_finite == count - 2);
  CHECK(keel::detail::fetch(device(), to + count - 1) == 0.5F);
}

}  // namespace test
