#include <sstream>

#include <keel/io/checkpoint.hpp>
#include <keel/io/transfer_state.hpp>

#include "interop/support.hpp"
#include "support/folder.hpp"

namespace test {

/// An fp16 run whose scale moves, with one layer that is not contiguous.
struct TorchRun {
  std::shared_ptr<TorchNet> net;
  TorchOpt opt;

  explicit TorchRun(std::uint64_t seed)
      : net(transposed(TorchNet::make(at::kHalf, seed))),
        opt(keel::Cpu{}, HalfParameters{net->named_parameters()}, keel::AdamW{.lr = 1e-2},
            keel::DynamicScale{.initial = 0x1p15, .window = 3}) {}

  static std::shared_ptr<TorchNet> transposed(std::shared_ptr<TorchNet> net) {
    net->extra->weight.set_data(net->extra->weight.detach().t());
    return net;
  }

  at::Tensor finish() {
    train_torch(*net, opt, 10, 20);
    return net->flat();
  }
};

TEST_CASE("a run goes on bit for bit from torch::save, in either order, and from a checkpoint") {
  Folder const folder;
  TorchRun whole(1);
  train_torch(*whole.net, whole.opt, 0, 10);
  REQUIRE((whole.opt.report().skips > 0 && whole.opt.updates() > 3));
  std::string const model_path = folder / "model.pt";
  std::string const optimizer_path = folder / "optimizer.pt";
  keel::Checkpoints const checkpoints(folder / "run");
  torch::save(whole.net, model_path);
  torch::save(whole.opt, optimizer_path);
  checkpoints.save(whole.opt);
  at::Tensor const expected = whole.finish();

  for (std::string_view const order : {"mo", "om", "o", "c"}) {
    TorchRun resumed(2);
    for (char const part : order) {
      if (part == 'm') torch::load(resumed.net, model_path);
      if (part == 'o') torch::load(resumed.opt, optimizer_path);
      if (part == 'c') CHECK(checkpoints.resume(resumed.opt).step == 10);
    }
    CHECK(resumed.finish().equal(expected));
    CHECK(resumed.opt.loss_scale() == whole.opt.loss_scale());
  }
}

TEST_CASE("loading the model leaves a remainder that is exactly a tie") {
  at::Tensor const w = torch::ones({1}, at::kBFloat16).requires_grad_();
  keel::TorchOptimizer opt{keel::Cpu{},
                           keel::TorchParameters<at::BFloat16>{named({{"w", w}}).named},
                           keel::Sgd{.lr = 0x1p-8}, keel::RemainderState{}};
  w.mutable_grad() = -torch::ones_like(w);
  opt.step();
  w.detach().copy_(w.detach().clone());
  opt.zero_grad();
  opt.step();
  CHECK(opt.master("w")[0] == 1 + 0x1p-8F);
}

TEST_CASE("an archive of version 1 opens") {
  at::Tensor const w = torch::zeros({2}, at::kHalf).requires_grad_();
  TorchOpt opt{keel::Cpu{}, named({{"w", w}}), keel::AdamW{.lr = 0.25, .beta1 = 0.5, .beta2 = 0.75},
               keel::DynamicScale{.initial = 8}};
  // It was saved after an overflow from a scale of 8, and one step with the gradient {2, -4}.
  torch::load(opt, KEEL_ARCHIVE_V1);
  CHECK(w.equal(torch::tensor({-0.25, 0.25}, at::kHalf)));
  CHECK(opt.slot("w", 0) == std::vector<float>{1, -2});
  CHECK(opt.slot("w", 1) == std::vector<float>{1, 4});
  CHECK((opt.attempts() == 2 && opt.updates() == 1 && opt.loss_scale() == 4));
}

TEST_CASE("another model's archive is refused, and changes nothing") {
  auto const saved = [](HalfParameters const& params) {
    std::stringstream stream;
    torch::save(TorchOpt{keel::Cpu{}, params}, stream);
    return stream;
  };
  auto const zeros = [](std::int64_t count) { return torch::zeros({count}).requires_grad_(); };
  at::Tensor const a = torch::ones({2}).requires_grad_();
  TorchOpt opt{keel::Cpu{}, named({{"a", a}, {"b", zeros(2)}})};
  auto const load = [&](std::stringstream stream) { torch::load(opt, stream); };
  check_refused([&] { load(saved(named({{"a", zeros(2)}}))); }, {"no state for 'b'"});
  check_refused([&] { load(saved(named({{"a", zeros(2)}, {"b", zeros(3)}}))); },
                {"'b'", "{3, 3}", "{3, 2}"});
  check_refused([&] { load(saved(named({{"a", zeros(2)}, {"b", zeros(2)}, {"c", zeros(2)}}))); },
                {"'c'"});

  at::Tensor const broken = (torch::ones({2}) / 0).requires_grad_();
  check_refused([&] { load(saved(named({{"a", zeros(2)}, {"b", broken}}))); }, {"'b'", "finite"});

  std::stringstream foreign;
  torch::save(TorchNet::make(), foreign);
  check_refused([&] { load(std::move(foreign)); }, {"not saved from"});
  torch::serialize::OutputArchive later;
  later.write("keel_version", c10::IValue(2));
  std::stringstream stream;
  later.save_to(stream);
  check_refused([&] { load(std::move(stream)); }, {"version 2"});
  CHECK(a.equal(torch::ones({2})));
}

TEST_CASE("torch::load keeps notes on the settings that differ") {
  Folder const folder;
  auto const net = TorchNet::make(at::kHalf);
  TorchOpt opt{keel::Cpu{}, HalfParameters{net->named_parameters()}};
  train_torch(*net, opt, 0, 2);
  torch::save(opt, (folder / "opt.pt").string());
  TorchOpt other{keel::Cpu{}, HalfParameters{net->named_parameters()}, keel::AdamW{.lr = 0.5}};
  other.zero_grad();
  torch::load(other, (folder / "opt.pt").string());
  CHECK(other.load_notes() == std::vector<std::string>{"AdamW.lr was 0.001 and is now 0.5"});
}

TEST_CASE("a parameter is thawed by a transfer to a new optimizer") {
  auto const net = TorchNet::make(at::kHalf);
  net->out->weight.set_requires_grad(false);
  TorchOpt opt{keel::Cpu{}, HalfParameters{net->named_parameters()}};
  train_torch(*net, opt, 0, 2);
  std::vector<float> const master = opt.master("first.weight");
  net->out->weight.set_requires_grad(true);
  TorchOpt next{keel::Cpu{}, HalfParameters{net->named_parameters()}};
  keel::transfer_state(opt, next);
  CHECK(next.master("first.weight") == master);
  CHECK(next.slot("first.weight", 1) == opt.slot("first.weight", 1));
  std::vector<float> const before = next.master("out.weight");
  train_torch(*net, next, 2, 3);
  CHECK((next.updates() == 3 && next.master("out.weight") != before));
}

}  // namespace test
