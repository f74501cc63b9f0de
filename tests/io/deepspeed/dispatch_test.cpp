// Part of the engine's suites, which have its kernels already, and are built for both back ends.

#include <string>
#include <vector>

#include <keel/io/deepspeed_dispatch.hpp>

#include "support/engine.hpp"

namespace test {

TEST_CASE("dispatch picks a config's types from the program's list") {
  keel::DeepSpeedConfig config;
  auto const picked = [&](keel::DType precision, auto rule) {
    config.precision = precision;
    config.rule = rule;
    std::string names;
    keel::dispatch_deepspeed<keel::half, keel::AdamW, keel::bfloat16, keel::Sgd>(
        config, [&]<class T, class Rule>(keel::DeepSpeedChoice<T, Rule> choice) {
          names += keel::name_of(keel::dtype_of<T>) + keel::detail::describe(choice.rule);
        });
    return names;
  };
  keel::Sgd const sgd{.lr = 3};
  CHECK(picked(keel::DType::f16, keel::AdamW{}) == "fp16" + keel::detail::describe(keel::AdamW{}));
  CHECK(picked(keel::DType::bf16, sgd) == "bf16" + keel::detail::describe(sgd));
  check_refused([&] { return picked(keel::DType::f32, sgd); },
                {"SGD in fp32", "only for fp16, AdamW, bf16, SGD"});
  check_refused([&] { return picked(keel::DType::f16, keel::Lion{}); }, {"Lion in fp16"});
}

/// Ten updates in which every gradient is 8.
std::vector<keel::StepReport> run_config(Rank& rank,
                                         keel::DeepSpeedChoice<half, keel::AdamW> choice) {
  keel::Parameters<half> params;
  auto const w = params.declare("w", 1, {.unit = "layer"});
  auto engine = choice.engine(rank.backend, params, rank.comm);
  engine.initialize([](keel::TensorInit const& tensor) { tensor.values[0] = 1; });
  std::vector<keel::StepReport> reports;
  while (engine.attempts() < 10) {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      auto const pass = engine.begin(batch, batch.count);
      rank.write(pass.backward("layer").grad(w), std::vector<half>(1, 8 * engine.loss_scale()));
      pass.finish(1);
    }
    reports.push_back(engine.step());
  }
  CHECK(engine.window().first == 10 * choice.config.batch.samples);
  return reports;
}

TEST_CASE("an engine runs as its config says, at the host's rates bit for bit") {
  using Decay = keel::DeepSpeedSchedule::Decay;
  keel::DeepSpeedConfig config;
  config.precision = keel::DType::f16;
  config.rule = keel::AdamW{.lr = 0.5};
  config.scale = keel::StaticScale{4};
  config.sharding.stage = 3;
  config.batch = {.samples = 4, .micro = 2};
  for (bool const clips : {false, true}) {
    config.schedule =
        keel::DeepSpeedSchedule{clips ? Decay::linear : Decay::cosine, 5, 8, 0.1, 0.3};
    if (clips) config.clip = keel::ClipNorm{2};
    auto const reports = on_ranks(1, [&](Rank& rank) {
      std::vector<keel::StepReport> seen;
      keel::dispatch_deepspeed<half, keel::AdamW>(
          config, [&](auto choice) { seen = run_config(rank, choice); });
      return seen;
    });
    REQUIRE(reports.at(0).size() == 10);
    for (std::int64_t update = 0; keel::StepReport const& report : reports[0]) {
      CHECK(report.lr == 0.5 * config.schedule.rate_factor(update++));
      CHECK(report.loss_scale == 4);
      CHECK(report.grad_norm == 8);
      check_near(report.clip_factor, clips ? 0.25 : 1, 1e-6);
    }
  }
}

}  // namespace test
