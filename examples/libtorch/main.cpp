// Fits a LibTorch module in bf16: first alone, and then on all of mpirun's ranks.

#include <torch/torch.h>

#include <iostream>
#include <sstream>

#include <keel/interop/libtorch.hpp>

#include "../common/mpi_main.hpp"

namespace {

torch::nn::Sequential make_model() {
  torch::manual_seed(1);
  torch::nn::Sequential model(torch::nn::Linear(8, 64), torch::nn::GELU(),
                              torch::nn::Linear(64, 1));
  model->to(torch::kBFloat16);
  return model;
}

/// The error in predicting the sum of eight numbers, on the rows that `seed` draws.
torch::Tensor loss_of(torch::nn::Sequential& model, std::uint64_t seed, std::int64_t rows) {
  torch::manual_seed(seed);
  torch::Tensor const x = torch::randn({rows, 8});
  return torch::mse_loss(model->forward(x.to(torch::kBFloat16)).to(torch::kFloat), x.sum(1, true));
}

double train_alone() {
  torch::nn::Sequential model = make_model();
  // [optimizer]
  keel::TorchOptimizer opt{
      keel::Cpu{}, keel::TorchParameters<at::BFloat16>{model->named_parameters()},
      keel::AdamW{.lr = 1e-2}, keel::DynamicScale{}, keel::ClipNorm{.max_norm = 1}};
  for (std::uint64_t step = 0; step < 150; ++step) {
    model->zero_grad();
    torch::Tensor const loss = loss_of(model, step, 32);
    opt.scale(loss).backward();
    opt.step(loss);
  }
  // [end]

  std::stringstream model_file;
  std::stringstream optimizer_file;
  // [saving]
  torch::save(model, model_file);
  torch::save(opt, optimizer_file);

  torch::load(model, model_file);
  torch::load(opt, optimizer_file);
  // [end]
  return loss_of(model, 1000, 256).item<double>();
}

double train_together(keel::Mpi const& ranks) {
  torch::nn::Sequential model = make_model();
  // [engine]
  keel::TorchEngine engine{keel::Cpu{},
                           keel::TorchParameters<at::BFloat16>{model->named_parameters()},
                           ranks,
                           keel::Zero1{},
                           keel::LockedGlobalBatch{.samples = 32, .micro = 8},
                           keel::AdamW{.lr = 1e-2},
                           keel::DynamicScale{},
                           keel::ClipNorm{.max_norm = 1}};
  while (engine.attempts() < 150) {
    for (keel::MicroBatch const& batch : engine.micro_batches())
      engine.backward(batch, batch.count, loss_of(model, batch.seed(0), batch.count));
    engine.step();
  }
  // [end]
  return loss_of(model, 1000, 256).item<double>();
}

}  // namespace

int main() {
  return examples::mpi_main([](keel::Mpi const& ranks) {
    double const alone = train_alone();
    double const together = train_together(ranks);
    if (ranks.rank() == 0)
      std::cout << "loss alone " << alone << ", and on " << ranks.size() << " rank(s) " << together
                << '\n';
    return alone < 0.5 && together < 0.5 ? 0 : 1;  // It starts near 8.
  });
}
