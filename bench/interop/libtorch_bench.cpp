// TorchOptimizer beside what a LibTorch program does today, on the tensors of GPT-2 small.

#include <torch/torch.h>

#include <string>
#include <vector>

#include <keel/interop/libtorch.hpp>

#include "support/compare.hpp"

namespace {

using Named = torch::OrderedDict<std::string, at::Tensor>;

/// fp32 parameters, as under autocast, each with a gradient.
Named gpt2_parameters() {
  torch::manual_seed(1);
  Named named;
  auto const add = [&](at::IntArrayRef shape) {
    at::Tensor const tensor = torch::randn(shape).requires_grad_();
    tensor.mutable_grad() = torch::randn(shape);
    named.insert(std::to_string(named.size()), tensor);
  };
  constexpr std::int64_t width = 768;
  add({50257, width});
  add({1024, width});
  for (int layer = 0; layer < 12; ++layer) {
    for (std::int64_t const rows : {3 * width, width, 4 * width}) {
      add({rows, width});
      add({rows});
    }
    add({width, 4 * width});
    for (int vector = 0; vector < 5; ++vector) add({width});
  }
  return named;
}

void compare(benchmark::State& state, int threads, bool clips) {
  torch::set_num_threads(threads);
  Named const ours = gpt2_parameters();
  std::vector<at::Tensor> const theirs = gpt2_parameters().values();
  double const max_norm = clips ? 1 : 1e30;
  keel::TorchOptimizer opt{keel::Cpu{.threads = threads}, keel::TorchParameters<>{ours},
                           keel::ClipNorm{max_norm}};
  torch::optim::AdamW reference(theirs, torch::optim::AdamWOptions());
  auto const their_step = [&] {
    if (clips) torch::nn::utils::clip_grad_norm_(theirs, max_norm);
    reference.step();
  };

  opt.step();
  their_step();
  double count = 0;
  for (std::size_t i = 0; i < theirs.size(); ++i) {
    count += static_cast<double>(theirs[i].numel());
    if (!ours[i].value().allclose(theirs[i], 0, 2e-6))
      return state.SkipWithError("the two steps give different weights");
  }
  bench::measure(state, bench::wall_seconds, {32 * count, [&] { opt.step(); }, their_step});
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  for (int const threads : {1, 2}) {
    for (bool const clips : {true, false}) {
      std::string const name = clips ? "beside_clip_and_adamw" : "beside_adamw_alone";
      bench::add(
          name + "/threads:" + std::to_string(threads),
          [=](benchmark::State& state) { compare(state, threads, clips); }, 11);
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
