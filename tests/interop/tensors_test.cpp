#include "interop/support.hpp"

namespace test {

/// Each update takes 0.25 from every weight whose gradient is positive.
inline constexpr keel::AdamW quarter_steps{.lr = 0.25, .eps = 1e-30, .weight_decay = 0};

inline at::Tensor leaf(at::Tensor const& values) { return values.detach().requires_grad_(); }

TEST_CASE("strides change neither the result nor the order of the state") {
  for (at::ScalarType const type : {at::kFloat, at::kHalf}) {
    torch::manual_seed(2);
    at::Tensor const values = torch::randn({3, 3, 3, 3}).to(type);
    at::Tensor const wide = torch::zeros({3, 3, 3, 6}, type);
    wide.slice(3, 0, 6, 2).copy_(values);
    HalfParameters const params =
        named({{"plain", leaf(values.clone())},
               {"channels_last", leaf(values.contiguous(at::MemoryFormat::ChannelsLast))},
               {"gaps", leaf(wide.slice(3, 0, 6, 2))}});
    TorchOpt opt{keel::Cpu{}, params, keel::AdamW{.lr = 0.1}, keel::Options{.zero_grads = true}};
    for (int step = 0; step < 3; ++step) {
      at::Tensor const factors = torch::randn({3, 3, 3, 3}).to(type);
      for (auto const& item : params.named) (item.value().square() * factors).sum().backward();
      REQUIRE(opt.step().applied());
    }
    CHECK(distance(params.named["plain"], values) > 0.2);
    for (std::string const name : {"channels_last", "gaps"}) {
      CHECK(!params.named[name].is_contiguous());
      CHECK(params.named[name].equal(params.named["plain"]));
      CHECK(opt.slot(name, 0) == opt.slot("plain", 0));
      CHECK(params.named[name].grad().count_nonzero().item<int>() == 0);
    }
    CHECK(wide.slice(3, 1, 6, 2).count_nonzero().item<int>() == 0);
  }
}

TEST_CASE("a tied parameter is updated once, and gradients that share memory each count") {
  at::Tensor const a = leaf(torch::ones({2, 2}));
  at::Tensor const b = leaf(torch::ones({2, 2}));
  TorchOpt opt{keel::Cpu{}, named({{"a", a}, {"b", b}, {"again", a}}), quarter_steps};
  ((a.view(-1) + b.view(-1)) * 3).sum().backward();
  b.mutable_grad() = a.grad().view({2, 2});
  check_near(opt.step().grad_norm, std::sqrt(8 * 9.0), 1e-6);
  CHECK(distance(torch::stack({a, b}), torch::full({}, 0.75)) < 1e-6);
}

TEST_CASE("weights that LibTorch writes or moves are trained from their new values") {
  at::Tensor const w = leaf(torch::ones({5}, at::kHalf));
  TorchOpt opt{keel::Cpu{}, named({{"w", w}}), quarter_steps};
  auto const after_a_step = [&] {
    w.mutable_grad() = torch::ones_like(w);
    opt.step();
    return w[4].item<float>();
  };
  CHECK(after_a_step() == 0.75F);
  w.detach().fill_(8);
  CHECK(after_a_step() == 7.75F);
  w.set_data(torch::full({5}, 16, at::kHalf));
  CHECK(after_a_step() == 15.75F);
  w.data().fill_(32);
  opt.refresh_masters();
  CHECK(after_a_step() == 31.75F);

  // A write that changes nothing must not lose updates which are too small for fp16.
  opt.set_lr(1e-3);
  for (int step = 0; step < 16; ++step) {
    w.detach().clamp_(0, 100);
    after_a_step();
  }
  CHECK(w[4].item<float>() == 31.75F - 0x1p-6F);
}

TEST_CASE("frozen parameters of any type are left alone, and thawing one is refused by name") {
  at::Tensor const frozen = torch::ones({2});
  at::Tensor const foreign = torch::ones({2}, at::kBFloat16);
  at::Tensor const w = leaf(torch::ones({2}));
  TorchOpt opt{keel::Cpu{}, named({{"codes", torch::ones({2}, at::kChar)},
                                   {"frozen", frozen},
                                   {"foreign", foreign},
                                   {"w", w}})};
  (w * frozen).sum().backward();
  CHECK(opt.step().applied());
  CHECK(frozen.equal(torch::ones({2})));
  frozen.requires_grad_();
  check_refused([&] { return opt.step(); }, {"'frozen'", "required no gradient"});
  frozen.requires_grad_(false);
  foreign.requires_grad_();
  check_refused([&] { return opt.step(); }, {"'foreign'", "required no gradient"});
}

TEST_CASE("tensors that keel cannot work on are refused by name") {
  auto const build = [](at::Tensor const& tensor) {
    return [=] { TorchOpt const opt{keel::Cpu{}, named({{"odd", leaf(tensor)}})}; };
  };
  check_refused(build(torch::ones({2}, at::kDouble)), {"'odd' is Double", "Half and Float"});
  check_refused(build(torch::ones({2}, at::kBFloat16)), {"'odd' is BFloat16"});
  check_refused(build(torch::ones({1}).expand({4})), {"'odd'", "share memory"});
  check_refused(build(torch::ones({2}).to_sparse()), {"'odd'", "Sparse"});
  check_refused(build(torch::empty({2}, at::kMeta)), {"'odd' is on meta"});
  check_refused([] { TorchOpt const opt{keel::Cpu{}, named({})}; }, {"no parameter"});

  at::Tensor const w = leaf(torch::ones({2}));
  TorchOpt opt{keel::Cpu{}, named({{"w", w}})};
  w.mutable_grad() = torch::ones({2}).to_sparse();
  check_refused([&] { return opt.step(); }, {"the gradient of 'w'", "Sparse"});
  w.mutable_grad() = torch::ones({1});
  check_refused([&] { return opt.step(); }, {"the gradient of 'w'", "{1}", "{2}"});
  w.mutable_grad().reset();
  w.set_data(torch::ones({2}, at::kHalf));
  check_refused([&] { return opt.step(); }, {"'w' is now fp16"});
  CHECK(opt.attempts() == 0);
}

}  // namespace test
