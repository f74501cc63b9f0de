#include "support/layers.hpp"

namespace test {
namespace {

/// FNV-1a, a float at a time.
struct FloatDigest {
  std::uint64_t value = 0xcbf29ce484222325U;

  void operator()(Array<float> const& array) {
    for (float const x : array.get()) {
      value = (value ^ std::bit_cast<std::uint32_t>(x)) * 0x100000001b3U;
    }
  }
};

}  // namespace

// The constant is only what the portable path gives; other tests show that it is right. Holding
// every build to it compares the back ends without compiling both into one program.
TEST_CASE("layer kernels give the same bits on every back end and path") {
  for (Backend const& path : paths()) {
    FloatDigest absorb;
    for (keel::NormShape const size :
         std::vector<keel::NormShape>{{90, 777}, {3, 3001}, {2, 9003}}) {
      auto const [rows, cols] = size;
      auto const x = array_of(noise(rows * cols, 1, 8));
      auto const dy = array_of(noise(rows * cols, 2));
      auto const w = array_of(noise(cols, 3));
      auto const y = output(rows * cols);
      auto const dx = output(rows * cols);
      auto const dw = output(cols);
      auto const db = output(cols);
      keel::layer_norm(path, y.data(), x.data(), w.data(), w.data(), size, 1e-5);
      keel::layer_norm_backward(path, dx.data(), dw.data(), db.data(), dy.data(), x.data(),
                                w.data(), size, 1e-5);
      for (auto const* array : {&y, &dx, &dw, &db}) absorb(*array);
      keel::rms_norm(path, y.data(), x.data(), w.data(), size, 1e-5);
      keel::rms_norm_backward(path, dx.data(), dw.data(), dy.data(), x.data(), w.data(), size,
                              1e-5);
      for (auto const* array : {&y, &dx, &dw}) absorb(*array);
      keel::masked_softmax(path, y.data(), x.data(), {1, 1, rows, cols}, Mask::causal(), 0.3);
      keel::masked_softmax_backward(path, dx.data(), dy.data(), y.data(), {1, 1, rows, cols},
                                    Mask::causal(), 0.3);
      for (auto const* array : {&y, &dx}) absorb(*array);
      keel::log_softmax(path, y.data(), x.data(), {rows, cols});
      keel::log_softmax_backward(path, dx.data(), dy.data(), y.data(), {rows, cols});
      for (auto const* array : {&y, &dx}) absorb(*array);
      Counts const targets(std::vector<int>(static_cast<std::size_t>(rows), 500));
      absorb(array_of({keel::cross_entropy(path, dx.data(), x.data(), targets.data(), {rows, cols},
                                           {.label_smoothing = 0.1})
                           .loss}));
      absorb(dx);
    }
    INFO(describe(path));
    CHECK(absorb.value == 0x49f278aabf578343U);
  }
}

TEST_CASE("z-loss, documents and windows give the same bits on every back end and path") {
  for (Backend const& path : paths()) {
    FloatDigest absorb;
    for (int const cols : {777, 3001, 9003}) {
      constexpr std::int64_t rows = 4;
      auto const x = array_of(noise(rows * cols, 1, 8));
      auto const y = output(rows * cols);
      auto const dx = output(rows * cols);
      auto const penalties = output(rows);
      Counts const offsets({0, 5, cols - 2, cols});
      keel::AttentionShape const shape{1, 1, rows, cols};
      Mask const mask = Mask::documents(offsets.span()) & Mask::sliding_window(cols - 8, 1);
      keel::masked_softmax(path, y.data(), x.data(), shape, mask, 0.3);
      keel::masked_softmax_backward(path, dx.data(), x.data(), y.data(), shape, mask, 0.3);
      for (auto const* array : {&y, &dx}) absorb(*array);
      Counts const targets({500, 0, -100, 776});
      absorb(
          array_of({keel::cross_entropy(
                        path, dx.data(), x.data(), targets.data(), {rows, cols},
                        {.label_smoothing = 0.1, .z_loss = 0.01, .row_z_losses = penalties.data()})
                        .loss}));
      for (auto const* array : {&dx, &penalties}) absorb(*array);
    }
    INFO(describe(path));
    CHECK(absorb.value == 0x6e9ba8650eacd8a9U);
  }
}

TEST_CASE("the exponential and the logarithm are within two units in the last place") {
  for (double const draw : noise(100000, 1)) {
    auto const x = static_cast<float>(-87 * std::abs(draw));
    auto const sum = static_cast<float>(std::exp(21 * draw * draw));
    double const exp_error = keel::detail::exponential(x) / std::exp(double{x}) - 1;
    double const log_error = keel::detail::logarithm(sum) - std::log(double{sum});
    if (!(std::abs(exp_error) <= 0x1p-22)) FAIL("exp of " << x << " is off by " << exp_error);
    if (!(std::abs(log_error) <= 0x1p-22 * std::log(sum))) FAIL("log of " << sum << " is off");
  }
  CHECK(keel::detail::exponential(0.0F) == 1);
  CHECK(keel::detail::exponential(-infinity()) == 0);
  CHECK(keel::detail::logarithm(1) == 0);
}

}  // namespace test
