#include "support/faulty_rule.hpp"
#include "support/model.hpp"

namespace test {

TEST_CASE("the first bad probe in program order is named and no update is applied") {
  Single<half> const model({1});
  Watched<> opt{backend(), model.params, keel::DynamicScale{}};
  model.grads.fill(1);
  Array<half> const fine(random_values<half>(9001, 1), 1);
  Array<half> const first(random_values<half>(9001, 2));
  Array<float> const later(std::vector<float>(10, not_a_number()));
  // First seen in another order than they go bad in.
  opt.probes().record("logits", fine.span());
  REQUIRE(opt.step(1).applied());

  first.poke(5000, -infinity());
  for (float const loss : {not_a_number(), 1.0F}) {
    opt.probes().record("block3.ln1.in", fine.span());
    opt.probes().record({"block3", "ln1.in"}, first.span());
    opt.probes().record("logits", later.span());
    keel::StepReport const report = opt.step(loss);
    CHECK(report.cause ==
          (loss == 1 ? keel::Cause::non_finite_probe : keel::Cause::non_finite_loss));
    check_mentions(to_string(report), {"skipped", "first bad probe 'block3.ln1.in' at index 5000"});
    CHECK(report.next_loss_scale == 65536);
  }
  opt.probes().set_active(false);
  opt.probes().record("logits", later.span());
  CHECK(opt.step(1).applied());
}

TEST_CASE("a probed gradient that overflows still lowers the scale") {
  Single<half> const model({1});
  Watched<> opt{backend(), model.params, keel::DynamicScale{}};
  model.grads.fill(infinity());
  opt.probes().record("gradient", model.grads.span());
  keel::StepReport const report = opt.step(1);
  CHECK(report.probe == "gradient");
  CHECK(report.next_loss_scale == 32768);

  model.grads.fill(1);
  Array<half> const unused(std::vector<half>(1, infinity()));
  opt.probes().record_gradient("input", unused.span());
  check_mentions(to_string(opt.step(1)), {"too high: a probed gradient", "'input'", "-> 16384"});
}

TEST_CASE("the audit lists what will not fit fp16") {
  Single<half> const model({1});
  Watched<> opt{backend(), model.params, keel::StaticScale{.value = 8}};
  auto& probes = opt.probes();
  auto const values = [](std::vector<float> const& list) { return Array<float>(list); };
  probes.record("fits", values({3, -4}).span());
  probes.record("residual", values({1}).span());
  probes.record("residual", values({-40000}).span());
  probes.record("tiny", values({1e-6F}).span());
  probes.record("zero", values({0}).span());
  probes.record("empty", values({}).span());
  probes.record_gradient("large gradient", values({8e6F}).span());
  probes.record_gradient("gradient", values({8}).span());
  probes.record_gradient("small gradient", values({8e-4F}).span());

  std::vector<keel::ProbeRange> const ranges = probes.ranges();
  CHECK(ranges.at(0).max_abs == 4);
  check_near(ranges[0].rms, 3.5355339, 1e-7);
  CHECK(ranges.at(5).max_abs == 1e6);
  std::string found;
  for (keel::Misfit const& misfit : keel::audit_fp16(ranges)) found += misfit.range.name + ";";
  CHECK(found == "residual;tiny;small gradient;");
  check_mentions(to_string(keel::audit_fp16(ranges).at(0)), {"'residual'", "4e+04"});
  CHECK(keel::audit_fp16(ranges, 1).at(0).range.name == "tiny");

  CHECK_FALSE(keel::first_difference(ranges, ranges, 0));
  probes.record("zero", values({1}).span());
  probes.record("tiny", values({1}).span());
  CHECK(keel::first_difference(ranges, probes.ranges()) == "tiny");
  probes.reset();
  CHECK(keel::audit_fp16(probes.ranges()).empty());
}

TEST_CASE("bad probes are refused by name") {
  Single<half> const model({1});
  Watched<> opt{backend(), model.params, keel::Probing{.capacity = 1}};
  auto& probes = opt.probes();
  check_refused([&] { probes.record(std::string(256, 'x'), model.weights.span()); },
                {"255 bytes", "256"});
  check_refused([&] { probes.record("null", static_cast<half*>(nullptr), 3); },
                {"'null'", "null pointer"});
  probes.record("one", model.weights.span());
  check_refused([&] { probes.record("two", model.weights.span()); }, {"'two'", "capacity"});
  check_refused([&] { probes.record_gradient("one", model.weights.span()); }, {"'one'", "both"});
}

TEST_CASE("probes that are off hold nothing and read nothing") {
  Single<half> const model({1});
  Plain<half, keel::Sgd> opt{backend(), model.params};
  static_assert(std::is_empty_v<std::remove_reference_t<decltype(opt.probes())>>);
  opt.probes().record("never read", static_cast<half*>(nullptr), 1000);
  CHECK(opt.step().applied());
}

TEST_CASE("a probe's name may have 255 bytes") {
  Single<half> const model({1});
  Array<half> const values({not_a_number()});
  Watched<> opt{backend(), model.params};
  opt.probes().record(std::string(255, 'x'), values.span());
  CHECK(opt.step().probe == std::string(255, 'x'));
}

TEST_CASE("a cross-check passes a sound back end and names what a faulty one gets wrong") {
  Tensor<half> const big(random_values<half>(9001, 1));
  Tensor<float> const small(random_values<float>(300, 2));
  keel::Parameters<half> params;
  big.add_to(params, "big");
  small.add_to(params, "small", {.group = "own"});
  Watched<> opt{backend(), params, keel::HeadroomScale{},
                keel::Group{"own", keel::AdamW{.lr = 0.1}}};
  Array<float> const number({0.5});
  opt.set_lr(number.data());
  for (unsigned step = 0; step < 3; ++step) {
    big.grads.set(random_values<half>(9001, step, step == 1 ? 1e6 : 100));
    small.grads.set(random_values<float>(300, step));
    CHECK(opt.cross_check(number.data()).empty());
  }
  CHECK(opt.updates() == 2);

  int calls = 0;
  bool const scalar = std::same_as<Backend, keel::Cpu> && keel::select_isa() == keel::Isa::scalar;
  Single<float> const model(std::vector<float>(512));
  model.grads.poke(300, 1);
  std::vector<keel::Difference> const found = Plain<float, FaultyRule>{
      backend(), model.params,
      FaultyRule{.calls =
                     scalar ? &calls : nullptr}}.cross_check();
  REQUIRE(found.size() == 2);
  check_mentions(to_string(found[1]), {"slot0 of 'w' at index 300 is 2"});
  check_mentions(to_string(found[0]),
                 {"weights of 'w' at index 300 is -2", "reference has -1", "1 element"});
}

}  // namespace test
