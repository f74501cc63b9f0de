#include "support/graph.cuh"
#include "support/recipe.hpp"

namespace test {

TEST_CASE(
    "a step with Lamb, Muon and the average can be captured, and replays with the same bits") {
  auto const run = [](bool captured) {
    Shaped<bfloat16> model;
    model.add(random_values<bfloat16>(600, 1), {20, 30}, {.group = "m"});
    model.add(random_values<bfloat16>(600, 2), 600);
    Recipe opt{backend(), model.params, keel::Group{"m", keel::Muon{}}, unit_scale};
    Graph const graph(backend().stream, [&] { opt.step_async(); });
    for (unsigned step = 0; step < 3; ++step) {
      for (Tensor<bfloat16> const& tensor : model.tensors)
        tensor.grads.set(random_values<bfloat16>(600, 3 + step));
      if (step == 1) model.tensors[0].grads.poke(0, infinity());
      captured ? graph.replay() : opt.step_async();
    }
    CHECK(opt.updates() == 2);
    return tensor_state(opt);
  };
  CHECK((run(true) == run(false)));
}

// tests/cuda/check_rule_counts.py reads the counts of its ranges.
TEST_CASE("steps whose traffic is counted", "[traffic]") {
  auto const step = [](char const* range, keel::Shape const& shape, std::string const& group) {
    Shaped<bfloat16> model;
    auto const count = static_cast<std::size_t>(shape.dims[0] * shape.dims[1]);
    model.add(random_values<bfloat16>(count, 1), shape, {.group = group}).grads.fill(1);
    model.add({1.0F}, {1, 1}, {.group = "m"});
    Recipe opt{backend(), model.params, keel::Group{"m", keel::Muon{}}, unit_scale};
    {
      auto const phase = device().phase(range);
      opt.step_async();
    }
    CHECK(opt.report().applied());
  };
  step("Lamb", {512, 512}, "");
  step("Muon", {32, 128}, "m");
}

}  // namespace test
