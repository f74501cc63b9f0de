#include <cmath>
#include <string_view>

#include "support/model.hpp"

namespace test {

/// The scale after each step of a pattern: '.' is clean, 'o' overflows, and 'n' has a NaN loss.
std::vector<float> scales_after(keel::DynamicScale policy, std::string_view pattern) {
  Single<half> const model({1});
  Full<half, keel::AdamW> opt{backend(), model.params, policy, no_decay};
  std::vector<float> scales;
  for (char const step : pattern) {
    model.grads.fill(step == '.' ? 0 : infinity());
    keel::StepReport const report = opt.step(step == 'n' ? not_a_number() : 1);
    REQUIRE(report.applied() == (step == '.'));
    REQUIRE((report.cause == keel::Cause::non_finite_loss) == (step == 'n'));
    REQUIRE(report.next_loss_scale == opt.loss_scale());
    scales.push_back(keel::detail::fetch(device(), opt.loss_scale_ptr()));
  }
  return scales;
}

using Scales = std::vector<float>;

TEST_CASE("the scale doubles after a window of clean steps") {
  CHECK(scales_after({.initial = 1024, .window = 4}, "....") == Scales{1024, 1024, 1024, 2048});
  CHECK(scales_after({.initial = 8, .window = 2}, ".o....") == Scales{8, 4, 4, 8, 8, 16});
}

TEST_CASE("hysteresis forgives overflows until the next rise") {
  CHECK(scales_after({.initial = 8, .window = 2, .hysteresis = 2}, "o.oo..oo") ==
        Scales{8, 8, 4, 2, 2, 4, 4, 2});
}

TEST_CASE("the scale stops at a floor below 1") {
  CHECK(scales_after({.initial = 1, .floor = 0.25}, "oooo") == Scales{0.5, 0.25, 0.25, 0.25});
}

TEST_CASE("the scale stops at a finite cap whose reciprocal is normal") {
  std::string const clean(300, '.');
  CHECK(scales_after({.window = 1}, clean).back() == 0x1p64F);
  float const highest = scales_after({.window = 1, .cap = 0x1p126}, clean).back();
  CHECK(highest == 0x1p126F);
  CHECK(std::isnormal(1 / highest));
}

TEST_CASE("a NaN loss leaves the scale alone") {
  CHECK(scales_after({.initial = 8, .window = 2}, ".nn.") == Scales{8, 8, 8, 16});
}

template <keel::Element T, keel::ScalePolicy Scale, keel::UpdateRule Rule>
void check_norm_is_unscaled(Scale scale, Rule rule) {
  Single<T> const model({0, 0});
  keel::Optimizer opt{backend(), model.params, scale, rule};
  model.grads.set({3 * opt.loss_scale(), 4 * opt.loss_scale()});
  keel::StepReport const report = opt.step();
  CHECK(report.grad_norm == 5);
  CHECK(report.max_grad == 4);
  check_near(opt.slot("w", 0)[0], 3, 1e-7);
  check_near(opt.slot("w", 0)[1], 4, 1e-7);
}

TEMPLATE_TEST_CASE("gradients are unscaled by the scale that they carry", "", half, bfloat16,
                   float) {
  keel::AdamW const rule{.beta1 = 0};
  check_norm_is_unscaled<TestType>(keel::NoScale{}, rule);
  check_norm_is_unscaled<TestType>(keel::StaticScale{.value = 24}, rule);
  // This scale rises in the very step that must still divide by the old one.
  check_norm_is_unscaled<TestType>(keel::DynamicScale{.initial = 1024, .window = 1}, rule);
}

TEST_CASE("clipping divides by the norm and not by its square") {
  Single<half> const model({0, 0});
  Full<half, keel::AdamW> opt{backend(), model.params, keel::AdamW{.beta1 = 0},
                              keel::DynamicScale{.initial = 64}, no_decay};
  model.grads.set({3 * 64, 4 * 64});
  CHECK(opt.step().grad_norm == 5);
  check_near(opt.slot("w", 0)[0], 0.6, 1e-6);
  check_near(opt.slot("w", 0)[1], 0.8, 1e-6);
}

TEST_CASE("an overflow in either of two optimizers lowers their shared scale once") {
  Single<half> const a({1.0F});
  Single<half> const b({1.0F});
  keel::DynamicScale const scale{.initial = 1024, .window = 2, .hysteresis = 2};
  Full<half, keel::AdamW> first{backend(), a.params, scale, no_decay};
  Watched<> second{backend(), b.params, scale};
  auto const step = [&](bool a_overflows, bool b_overflows) {
    a.grads.fill(a_overflows ? INFINITY : 1);
    b.grads.fill(b_overflows ? INFINITY : 1);
    first.step_async();
    second.step_async();
    keel::share_loss_scale(first, second);
    CHECK(first.loss_scale() == second.loss_scale());
    return first.loss_scale();
  };
  CHECK(step(false, true) == 1024);
  CHECK(step(true, false) == 512);
  CHECK(step(true, true) == 256);
  CHECK(step(false, false) == 256);
  CHECK(step(false, false) == 512);
  CHECK((first.updates() == 3 && second.updates() == 3));

  Watched<> other{backend(), b.params, keel::HeadroomScale{}};
  check_refused([&] { keel::share_loss_scale(first, other); }, {"DynamicScale", "HeadroomScale"});
  Watched<> higher{backend(), b.params, keel::DynamicScale{.floor = 4096}};
  check_refused([&] { keel::share_loss_scale(first, higher); }, {"same settings", "512", "4096"});
}

}  // namespace test
