#include "interop/support.hpp"

namespace test {

TEST_CASE("a module follows torch's AdamW through absent and reallocated gradients") {
  auto const ours = TorchNet::make();
  auto const theirs = TorchNet::make();
  at::Tensor const start = ours->flat();
  auto const vectors_keep = [](std::string const& /*name*/, at::Tensor const& tensor) {
    return keel::TensorOptions{.decay = tensor.dim() > 1};
  };
  TorchOpt opt{keel::Cpu{}, HalfParameters{ours->named_parameters(), vectors_keep},
               keel::AdamW{.lr = 1e-2, .weight_decay = 0.5}, keel::DynamicScale{},
               keel::ClipNorm{.max_norm = 8}};

  std::vector<at::Tensor> matrices;
  std::vector<at::Tensor> vectors;
  for (at::Tensor const& tensor : theirs->parameters())
    (tensor.dim() > 1 ? matrices : vectors).push_back(tensor);
  torch::optim::AdamW reference(matrices, torch::optim::AdamWOptions(1e-2).weight_decay(0.5));
  reference.add_param_group({vectors, std::make_unique<torch::optim::AdamWOptions>(
                                          torch::optim::AdamWOptions(1e-2).weight_decay(0))});

  std::vector<at::Tensor> old_gradients;  // Held, so that no address comes back.
  int clipped = 0;
  for (int step = 0; step < 40; ++step) {
    old_gradients.push_back(ours->first->weight.grad());
    train_torch(*ours, opt, step, step + 1);
    reference.zero_grad();
    theirs->loss(step, step % 3 != 0).backward();
    double const norm = torch::nn::utils::clip_grad_norm_(theirs->parameters(), 8);
    reference.step();
    check_near(opt.report().grad_norm, norm, 1e-4);
    clipped += norm > 8 ? 1 : 0;
  }
  CHECK(clipped > 0);
  CHECK(clipped < 40);
  CHECK(distance(ours->flat(), start) > 0.1);
  CHECK(distance(ours->flat(), theirs->flat()) < 1e-5);
}

TEST_CASE("fp16 layers beside an fp32 norm skip overflows whole, and then learn") {
  auto const net = TorchNet::make(at::kHalf);
  at::Tensor const start = net->flat();
  TorchOpt opt{keel::Cpu{}, HalfParameters{net->named_parameters()}, keel::AdamW{.lr = 1e-2},
               keel::DynamicScale{.initial = 0x1p20}};
  double const untrained = net->held_out_loss();
  train_torch(*net, opt, 0, 1);
  CHECK(opt.report().cause == keel::Cause::scale_too_high);
  CHECK(opt.report().tensor == "first.weight");
  CHECK(net->flat().equal(start));

  train_torch(*net, opt, 1, 200);
  CHECK(net->held_out_loss() < untrained / 10);
  std::vector<float> master = opt.master("out.weight");
  at::Tensor const precise = at::from_blob(master.data(), {1, 40});
  CHECK(precise.to(at::kHalf).equal(net->out->weight));
  CHECK(distance(precise, net->out->weight) > 0);
}

TEST_CASE("under autocast each pass sees the new fp32 weights") {
  for (at::ScalarType const type : {at::kHalf, at::kBFloat16}) {
    auto const net = TorchNet::make();
    TorchOpt opt{keel::Cpu{}, HalfParameters{net->named_parameters()}, keel::AdamW{.lr = 1e-2},
                 keel::DynamicScale{.initial = 0x1p20}};
    double const start = net->held_out_loss();
    for (int step = 0; step < 200; ++step) {
      at::autocast::set_autocast_dtype(at::kCPU, type);
      at::autocast::set_autocast_enabled(at::kCPU, true);
      CHECK(net->first(torch::ones({1, 6})).scalar_type() == type);
      at::Tensor const loss = net->loss(step);
      at::autocast::set_autocast_enabled(at::kCPU, false);
      opt.zero_grad();
      opt.scale(loss).backward();
      opt.step(loss);
    }
    CHECK((opt.report().skips > 0) == (type == at::kHalf));
    CHECK(net->held_out_loss() < start / 10);
  }
}

TEST_CASE("a backward pass through weights that a step has changed is refused") {
  auto const net = TorchNet::make();
  TorchOpt opt{keel::Cpu{}, HalfParameters{net->named_parameters()}};
  at::Tensor const early = net->loss(0);
  train_torch(*net, opt, 0, 1);
  check_refused<c10::Error>([&] { early.backward(); }, {"inplace operation"});
}

TEST_CASE("a loss must be one number, and one that is not finite is blamed") {
  auto const net = TorchNet::make();
  TorchOpt opt{keel::Cpu{}, HalfParameters{net->named_parameters()}, keel::DynamicScale{}};
  check_refused([&] { return opt.step(torch::ones({2, 3})); }, {"one number", "{2, 3}"});
  check_refused([&] { return opt.scale({}); }, {"undefined"});
  CHECK(opt.scale(torch::full({1}, 4, at::kHalf)).item<float>() == 4 * 65536);
  CHECK(opt.step(torch::zeros({}, at::kDouble) / 0).cause == keel::Cause::non_finite_loss);
  CHECK(opt.step().applied());
}

TEST_CASE("a default dtype of 16 bits changes nothing") {
  auto const trained = [](at::ScalarType usual) {
    auto const net = TorchNet::make(at::kHalf);
    TorchOpt opt{keel::Cpu{}, HalfParameters{net->named_parameters()},
                 keel::DynamicScale{.initial = 256}};
    at::Tensor const loss = net->loss(1);
    torch::set_default_dtype(c10::scalarTypeToTypeMeta(usual));
    opt.scale(loss).backward();
    CHECK(opt.step(loss).applied());
    torch::set_default_dtype(c10::scalarTypeToTypeMeta(at::kFloat));
    return opt.slot("first.weight", 0);
  };
  CHECK(trained(at::kHalf) == trained(at::kFloat));
  CHECK(trained(at::kBFloat16) == trained(at::kFloat));
}

}  // namespace test
