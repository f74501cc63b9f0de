#include <unistd.h>

#include "support/layers.hpp"

namespace test {
namespace {

Reals plain_log_softmax(Reals row) {
  double const top = *std::ranges::max_element(row);
  double total = 0;
  for (double const x : row) total += std::exp(x - top);
  for (double& x : row) x = x - top - std::log(total);
  return row;
}

/// Logits whose padding holds NaN.
template <keel::Element T>
Reals padded_logits(keel::LogitShape shape, unsigned seed) {
  Reals x = noise<T>(shape.rows * shape.padded_classes, seed, 3);
  for (std::int64_t row = 0; row < shape.rows; ++row) {
    std::fill_n(x.begin() + row * shape.padded_classes + shape.classes,
                shape.padded_classes - shape.classes, not_a_number());
  }
  return x;
}

keel::LogitShape logit_shape(Reference const& c) {
  return {c["shape"].at(0).integer(), c["shape"].at(1).integer()};
}

}  // namespace

TEST_CASE("log-softmax matches PyTorch", "[reference]") {
  auto const cases = Reference::load("ops.json")["log_softmax"].items();
  REQUIRE(cases.size() == 10);
  for (Reference const& c : cases) {
    INFO(c["name"].text());
    auto const y = array_of(c["x"].numbers());
    auto const dx = array_of(c["dy"].numbers());
    keel::log_softmax(backend(), y.data(), y.data(), logit_shape(c));
    keel::log_softmax_backward(backend(), dx.data(), dx.data(), y.data(), logit_shape(c));
    check_close(reals(y), c["float64"]["y"].numbers(), 0.25);
    check_close(reals(dx), c["float64"]["dx"].numbers(), largest(c["dy"].numbers()));
  }
}

TEST_CASE("cross-entropy matches PyTorch", "[reference]") {
  auto const cases = Reference::load("ops.json")["cross_entropy"].items();
  REQUIRE(cases.size() == 31);
  for (Reference const& c : cases) {
    INFO(c["name"].text());
    keel::LogitShape const shape = logit_shape(c);
    Reals const numbers = c["target"].numbers();
    Words<std::int64_t> const targets({numbers.begin(), numbers.end()});
    std::string const reduction = c["reduction"].text();
    auto const dloss = array_of(c["dloss"].numbers());
    auto const losses = output(shape.rows);
    auto const dx = output(shape.rows * shape.classes);
    keel::CrossEntropyOptions options{.ignore_index = c["ignore_index"].integer(),
                                      .label_smoothing = c["label_smoothing"].number(),
                                      .row_losses = losses.data()};
    if (reduction != "mean") options.reduction = keel::LossReduction::sum;
    if (reduction == "none") {
      options.row_scales = dloss.data();
    } else {
      options.loss_scale = dloss.data();
    }
    auto const result = keel::cross_entropy(backend(), dx.data(), array_of(c["x"].numbers()).data(),
                                            targets.data(), shape, options);

    // PyTorch has NaN for the gradient of an ignored row, and for the mean of no rows.
    Reals loss = c["float64"]["loss"].numbers();
    Reals gradient = c["float64"]["dx"].numbers();
    std::int64_t tokens = shape.rows;
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      if (targets.get()[static_cast<std::size_t>(row)] != options.ignore_index) continue;
      std::fill_n(gradient.begin() + row * shape.classes, shape.classes, 0);
      --tokens;
    }
    if (tokens == 0 && reduction == "mean") loss = {0};
    CHECK(result.tokens == tokens);
    check_close(reduction == "none" ? reals(losses) : Reals{result.loss}, loss, 0.25);
    check_close(reals(dx), gradient, 0.1 * largest(reals(dloss)));
  }
}

TEST_CASE("log-softmax from bf16 to fp32 leaves out the padding at any width") {
  for (std::int64_t const classes : row_widths()) {
    keel::LogitShape const shape{2, classes, classes + (classes % 2) * 5};
    Reals const x = padded_logits<bfloat16>(shape, 1);
    Reals const dy = padded_logits<float>(shape, 2);
    Reals y;
    Reals dx;
    for (std::int64_t const first : {std::int64_t{0}, shape.padded_classes}) {
      Reals const grads = slice(dy, first, classes);
      double const total = dot(grads, Reals(grads.size(), 1));
      for (double const log : plain_log_softmax(slice(x, first, classes))) {
        y.push_back(log);
        dx.push_back(dy[dx.size()] - std::exp(log) * total);
      }
      y.resize(static_cast<std::size_t>(first + shape.padded_classes), -infinity());
      dx.resize(y.size());
    }
    for (Backend const& path : paths()) {
      INFO(describe(path) << ", " << classes << " classes");
      auto const got = output(std::ssize(x));
      auto const got_dx = output(std::ssize(x));
      keel::log_softmax(path, got.data(), array_of<bfloat16>(x).data(), shape);
      keel::log_softmax_backward(path, got_dx.data(), array_of(dy).data(), got.data(), shape);
      check_close(reals(got), y, 0.25);
      check_close(reals(got_dx), dx, largest(dy));
    }
  }
}

TEST_CASE("cross-entropy writes scaled fp16 gradients over padded logits at any width") {
  for (std::int64_t const classes : row_widths()) {
    keel::LogitShape const shape{3, classes, classes + (classes % 2) * 5};
    double const smoothing = classes % 3 == 1 ? 0.125 : 0;
    Reals const x = padded_logits<half>(shape, 3);
    std::vector const chosen{static_cast<int>(classes - 1), -100, static_cast<int>(classes / 3)};
    Reals dx(x.size());
    double loss = 0;
    for (std::int64_t const row : {0, 2}) {
      std::int64_t const first = row * shape.padded_classes;
      std::int64_t column = 0;
      for (double const log : plain_log_softmax(slice(x, first, classes))) {
        double const wanted = smoothing / static_cast<double>(classes) +
                              (column == chosen[static_cast<std::size_t>(row)] ? 1 - smoothing : 0);
        loss -= wanted * log / 2;
        dx[static_cast<std::size_t>(first + column++)] = (std::exp(log) - wanted) * 1024 / 2;
      }
    }
    Counts const targets(chosen);
    keel::CrossEntropyOptions const options{.loss_scale = 1024, .label_smoothing = smoothing};
    for (Backend const& path : paths()) {
      INFO(describe(path) << ", " << classes << " classes");
      auto const logits = array_of<half>(x);
      float const alone =
          keel::cross_entropy(path, logits.data(), targets.data(), shape, options).loss;
      auto const result =
          keel::cross_entropy(path, logits.data(), logits.data(), targets.data(), shape, options);
      CHECK(result.tokens == 2);
      CHECK(result.loss == alone);
      check_close({result.loss}, {loss}, 0.25);
      check_close<half>(reals(logits), dx, 512 / static_cast<double>(classes));
    }
  }
}

TEST_CASE("z-loss of two equal logits has its known loss and gradient") {
  auto const x = array_of({0, 0});
  auto const result = keel::cross_entropy(backend(), x.data(), x.data(), Counts({0}).data(), {1, 2},
                                          {.z_loss = 0.1});
  check_near(result.loss, 0.7412, 0, 5e-5);
  check_near(reals(x)[0], -0.4307, 0, 5e-5);
  check_near(reals(x)[1], 0.5693, 0, 5e-5);
}

TEMPLATE_TEST_CASE("z-loss combines with every option at any width", "", float, half) {
  constexpr double z = 0x1p-6;
  Reals const weights{0.5, 7, 2};
  int turn = 0;
  for (std::int64_t const classes : row_widths()) {
    keel::LogitShape const shape{3, classes, classes + (classes % 2) * 5};
    double const smoothing = ++turn % 2 == 0 ? 0.125 : 0;
    bool const mean = turn % 3 != 0;
    std::vector const chosen{static_cast<int>(classes - 1), -7, static_cast<int>(classes / 3)};
    // The ignored row is all NaN, and the last lies so low that log Z is negative.
    Reals x = padded_logits<TestType>(shape, 4);
    std::fill_n(x.begin() + shape.padded_classes, classes, not_a_number());
    for (double& logit : std::span(x).last(x.size() / 3)) {
      logit = static_cast<TestType>(logit - 24);
    }
    Reals dx(x.size());
    Reals losses(3);
    Reals penalties(3);
    for (std::size_t const row : {0U, 2U}) {
      std::size_t const first = row * x.size() / 3;
      Reals const logs = plain_log_softmax(slice(x, static_cast<std::int64_t>(first), classes));
      double const log_z = x[first] - logs[0];
      losses[row] = penalties[row] = z * log_z * log_z;
      for (std::size_t i = 0; i < logs.size(); ++i) {
        double const wanted = smoothing / static_cast<double>(classes) +
                              (static_cast<int>(i) == chosen[row] ? 1 - smoothing : 0);
        losses[row] -= wanted * logs[i];
        dx[first + i] =
            (std::exp(logs[i]) * (1 + 2 * z * log_z) - wanted) * weights[row] * (mean ? 128 : 256);
      }
    }
    Counts const targets(chosen);
    auto const scale = array_of({256});
    auto const scales = array_of(weights);
    for (Backend const& path : paths()) {
      INFO(describe(path) << ", " << classes << " classes");
      auto const logits = array_of<TestType>(x);
      auto const row_losses = output(3);
      auto const row_penalties = output(3);
      keel::CrossEntropyOptions const options{
          .loss_scale = scale.data(),
          .ignore_index = -7,
          .label_smoothing = smoothing,
          .reduction = mean ? keel::LossReduction::mean : keel::LossReduction::sum,
          .row_losses = row_losses.data(),
          .row_scales = scales.data(),
          .z_loss = z,
          .row_z_losses = row_penalties.data()};
      float const alone =
          keel::cross_entropy(path, logits.data(), targets.data(), shape, options).loss;
      auto const result =
          keel::cross_entropy(path, logits.data(), logits.data(), targets.data(), shape, options);
      CHECK((result.tokens == 2 && result.loss == alone));
      check_close({result.loss}, {(losses[0] + losses[2]) / (mean ? 2 : 1)}, 0.25);
      check_close(reals(row_losses), losses, 0.25);
      check_close(reals(row_penalties), penalties, z);
      check_close<TestType>(reals(logits), dx, 512 / static_cast<double>(classes));
    }
  }
}

TEST_CASE("a z-loss that overflows shows in the loss, and none is computed unasked") {
  auto const x = array_of({3e38, 0});
  auto const penalty = output(1);
  Counts const target({0});
  auto const loss = [&](double z) {
    return keel::cross_entropy(backend(), x.data(), target.data(), {1, 2},
                               {.z_loss = z, .row_z_losses = penalty.data()})
        .loss;
  };
  CHECK(loss(1e-4) == infinity());
  CHECK(loss(0) == 0);
  CHECK(reals(penalty) == Reals{0});
}

TEST_CASE("log-softmax and cross-entropy have the gradients of their forward passes") {
  keel::LogitShape const shape{2, 6};
  Reals const x = noise(12, 1, 2);
  Reals const dy = noise(12, 2);
  auto const y = output(12);
  auto const dx = output(12);
  auto const forward = [&](Reals const& at) {
    keel::log_softmax(backend(), y.data(), array_of(at).data(), shape);
    return dot(reals(y), dy);
  };
  forward(x);
  keel::log_softmax_backward(backend(), dx.data(), array_of(dy).data(), y.data(), shape);
  check_differences(x, reals(dx), forward);

  Counts const targets({4, 0});
  for (double const z : {0.0, 0.1}) {
    auto const loss = [&](Reals const& at) {
      return keel::cross_entropy(backend(), dx.data(), array_of(at).data(), targets.data(), shape,
                                 {.label_smoothing = 0.2, .z_loss = z})
          .loss;
    };
    loss(x);
    check_differences(x, reals(dx), loss);
  }
}

TEST_CASE("a target out of range is reported") {
  std::vector<std::int64_t> chosen(600, 1);
  chosen[7] = -100;
  chosen[300] = 3;  // A padding column is no class.
  chosen[301] = -1;
  chosen[599] = std::int64_t{1} << 32;
  Words const targets(chosen);
  keel::LogitShape const shape{600, 3, 4};
  auto const x = array_of(Reals(2400));
  auto const run = [&](keel::LogitShape given, keel::CrossEntropyOptions const& options = {}) {
    return keel::cross_entropy(backend(), x.data(), targets.data(), given, options);
  };
  check_refused([&] { return run(shape); }, {"row 300 is 3", "3 classes", "bad targets: 3"});
  check_refused([&] { return run({1, 3, 2}); }, {"padded_classes", "is 2"});
  check_refused([&] { return run({1, 0}); }, {"classes", "is 0"});
  check_refused([&] { return run({1, 3}, {.label_smoothing = 1.5}); }, {"label_smoothing", "1.5"});
  check_refused([&] { return run({1, 3}, {.loss_scale = -2}); }, {"loss_scale", "-2"});
  check_refused([&] { return run({1, 3}, {.z_loss = -0.5}); }, {"z_loss", "-0.5"});
  check_refused([&] { return run({1, 3}, {.z_loss = not_a_number()}); }, {"z_loss", "nan"});
  check_refused([&] { return run({1, 3}, {.z_loss = 1e39}); }, {"z_loss", "1e+39"});
  check_refused([&] { return run({1, 3}, {.row_z_losses = x.data()}); },
                {"row_z_losses", "overlaps"});
  CHECK(run({0, 3}).loss == 0);

  Words const result{std::vector<keel::CrossEntropyResult>(1)};
  keel::cross_entropy_async(backend(), result.data(), x.data(), x.data(), targets.data(), shape);
  keel::CrossEntropyResult const found = result.get()[0];
  CHECK(std::isnan(found.loss));
  CHECK((found.tokens == 599 && found.bad_targets == 3));
  CHECK((found.first_bad_row == 300 && found.first_bad_target == 3));
  CHECK(slice(reals(x), 1200, 4) == Reals(4));
}

TEST_CASE("cross-entropy reaches rows past 2^31 logits", "[large]") {
  constexpr keel::LogitShape shape{43000, 50257};
  constexpr std::size_t bytes = shape.rows * shape.classes * sizeof(half);
  need_gib(5);
  keel::detail::Buffer<Backend> const memory(device(), bytes, keel::detail::Lifetime::state);
  device().zero(memory.data(), bytes);
  auto* const logits = static_cast<half*>(memory.data());
  auto const losses = output(shape.rows);
  auto const result = keel::cross_entropy(
      backend(), logits, logits, Counts(std::vector<int>(shape.rows, 50256)).data(), shape,
      {.reduction = keel::LossReduction::sum, .row_losses = losses.data()});
  CHECK(result.tokens == shape.rows);
  check_close(reals(losses), Reals(shape.rows, std::log(50257.0)), 0);
  for (std::int64_t const row : {0, 42730, 42731, 42999}) {
    auto const last = keel::detail::fetch(device(), logits + (row + 1) * shape.classes - 2, 2);
    check_close<half>(reals(last), {1 / 50257.0, 1 / 50257.0 - 1}, 0);
  }
}

}  // namespace test
