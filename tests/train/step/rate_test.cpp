#include "support/model.hpp"

namespace test {

/// Three weights of 1 with gradients of 1: in no group, without decay, and in the group "head".
struct GroupedModel {
  Tensor<float> body{{1}};
  Tensor<float> bias{{1}};
  Tensor<float> head{{1}};
  keel::Parameters<float> params;

  GroupedModel() {
    body.add_to(params, "body");
    bias.add_to(params, "bias", {.decay = false});
    head.add_to(params, "head", {.group = "head"});
    for (auto const* tensor : {&body, &bias, &head}) tensor->grads.fill(1);
  }

  [[nodiscard]] std::vector<float> weights() const {
    return {body.weights.get()[0], bias.weights.get()[0], head.weights.get()[0]};
  }

  [[nodiscard]] Plain<float, keel::Sgd> optimizer(
      keel::Sgd rule, std::vector<keel::Group<keel::Sgd>> const& groups) const {
    return {backend(), params, rule, groups};
  }
};

TEST_CASE("groups and the decay option have their own settings") {
  GroupedModel const model;
  Plain<float, keel::Sgd> opt{backend(), model.params, keel::Sgd{.lr = 0.25, .weight_decay = 1},
                              keel::Group{"head", keel::Sgd{.lr = 2}}};
  opt.step();
  CHECK(model.weights() == std::vector<float>{0.5, 0.75, -1});
  opt.set_group("head", {.lr = 4});
  opt.set_group("", {.lr = 0.5});
  opt.step();
  CHECK(model.weights() == std::vector<float>{0, 0.25, -5});
}

TEST_CASE("a rate that the user sets moves every group in proportion") {
  GroupedModel const model;
  auto opt = model.optimizer({.lr = 0.25}, {{"head", {.lr = 1}}});
  opt.set_lr(2);
  CHECK(opt.step().lr == 2);
  CHECK(model.weights() == std::vector<float>{-1, -1, -7});
  check_refused([&] { opt.set_lr(-1); }, {"learning rate", "-1"});
  check_refused([&] { opt.set_group("", {.lr = 0.001}); }, {"set_lr governs", "0.001"});
}

TEST_CASE("loss and rate are read from memory when the step runs") {
  GroupedModel const model;
  auto opt = model.optimizer({.lr = 1}, {{"head", {.lr = 1}}});
  Array<float> const numbers({0, 0});
  opt.set_lr(numbers.data());
  numbers.set({3, 7});
  CHECK(opt.step(numbers.data() + 1).loss == 7);
  CHECK(model.weights()[0] == -2);

  numbers.set({not_a_number(), 7});
  check_refused<keel::TrainingError>([&] { opt.step(); }, {"learning rate is nan"});
  CHECK(model.weights()[0] == -2);
}

TEST_CASE("groups that do not match the tensors are refused by name") {
  GroupedModel const model;
  check_refused([&] { return model.optimizer({}, {}); }, {"'head'", "no keel::Group"});
  check_refused([&] { return model.optimizer({}, {{"head", {}}, {"haed", {}}}); }, {"'haed'"});
  check_refused([&] { return model.optimizer({}, {{"head", {}}, {"head", {}}}); }, {"twice"});
  check_refused([&] { return model.optimizer({}, {{"head", {.lr = -2}}}); }, {"'head'", "-2"});

  auto opt = model.optimizer({.lr = 0}, {{"head", {.lr = 1}}});
  check_refused([&] { opt.set_lr(1); }, {"proportion", "'head'"});
  check_refused([&] { opt.set_group("tail", {}); }, {"'tail'"});
  check_refused([&] { opt.set_group("head", {.momentum = 0.9}); }, {"'head'", "1 slot(s)"});
}

TEST_CASE("a rate of 0 is flagged once it stays, unless a group still trains") {
  Tensor<half> const model({1.0F});
  keel::Parameters<half> plain;
  keel::Parameters<half> grouped;
  model.add_to(plain, "w");
  model.add_to(grouped, "w", {.group = "own"});
  Plain<half, keel::Sgd> still{backend(), plain, keel::Sgd{.lr = 0}};
  Plain<half, keel::Sgd> moving{backend(), grouped, keel::Sgd{.lr = 0},
                                keel::Group{"own", keel::Sgd{}}};
  for (int step = 0; step < 4; ++step) {
    CHECK(still.step().zero_rate == (step >= 2));
    CHECK(!moving.step().zero_rate);
  }
}

TEST_CASE("lr gives the rate before the schedule, however it was set") {
  Single<half> const model({1.0F});
  Full<half, keel::AdamW> opt{backend(), model.params, keel::AdamW{.lr = 0.5},
                              keel::LinearDecay{.warmup = 9, .total = 20}};
  CHECK(opt.lr() == 0.5);
  opt.set_lr(0.25);
  CHECK(opt.lr() == 0.25);
  Array<float> const rate({0.125});
  opt.set_lr(rate.data());
  CHECK(opt.lr() == 0.125);
}

}  // namespace test
