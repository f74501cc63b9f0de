#include <tuple>

#include "support/array.hpp"

namespace test {

/// fp16 weights of 1, with a master and AdamW's slots in 8 bits.
struct Int8Arrays {
  static constexpr std::size_t count = 289;

  Array<half> weights{std::vector<half>(count, 1.0F)};
  Array<half> grads{std::vector<half>(count)};
  Array<float> master{std::vector<float>(count, 1.0F)};
  Array<std::uint8_t> first{std::vector<std::uint8_t>(count)};
  Array<std::uint8_t> second{std::vector<std::uint8_t>(count)};
  Array<std::uint16_t> scales{std::vector<std::uint16_t>(20)};
  keel::UpdateTensor<half, half, keel::Int8State> view{weights.data(),
                                                       grads.data(),
                                                       count,
                                                       master.data(),
                                                       {first.data(), second.data()},
                                                       {scales.data(), scales.data() + 10}};
};

TEST_CASE("the bare update codes 8-bit moments from each block's largest") {
  Int8Arrays arrays;
  std::vector<half> grads(Int8Arrays::count, 2.0F);
  grads[1] = -1;
  grads[2] = 0x1p-15F;
  grads[288] = 0.25F;
  arrays.grads.set(grads);
  // With no averaging the moments are g and its square, which need no rounding.
  keel::AdamW const rule{.lr = 0x1p-14, .beta1 = 0, .beta2 = 0, .eps = 1e-30, .weight_decay = 0};
  keel::update(backend(), rule, arrays.view);
  CHECK((arrays.master.get()[1] == 1 + 0x1p-14F && arrays.weights.floats()[1] == 1));
  auto const codes = [&](std::size_t i) {
    return std::pair<int, int>(arrays.first.get()[i], arrays.second.get()[i]);
  };
  CHECK(codes(0) == std::pair(127, 255));
  CHECK(codes(1) == std::pair(0x80 + 127 - 8, 255 - 16));
  CHECK(codes(2) == std::pair(0, 0));
  CHECK(codes(288) == std::pair(127, 255));
  CHECK(arrays.scales.get()[9] == arrays.scales.get()[0] - 3 * 128);

  arrays.view.slot_scales[1] = nullptr;
  check_refused([&] { return keel::update(backend(), rule, arrays.view); },
                {"slot_scales[1]", "null"});
}

TEST_CASE("the bare update gives 8-bit state the same bits on each path") {
  auto const run = [](Backend path) {
    Int8Arrays const arrays;
    for (unsigned step = 1; step <= 3; ++step) {
      arrays.grads.set(random_values<half>(Int8Arrays::count, step));
      keel::update(path, keel::AdamW{}, arrays.view, {.step = step});
    }
    return std::tuple(arrays.master.get(), arrays.first.get(), arrays.second.get(),
                      arrays.scales.get());
  };
  auto const expected = run(paths()[0]);
  for (Backend const& path : paths()) {
    INFO(describe(path));
    CHECK((run(path) == expected));
  }
}

}  // namespace test
