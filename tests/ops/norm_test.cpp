#include "support/layers.hpp"

namespace test {
namespace {

struct NormInput {
  keel::NormShape shape;
  double eps;
  Reals x;
  Reals weight;
  Reals bias;  ///< Empty for none.
  Reals dy;
};

struct NormOutput {
  Reals y, mean, rstd, dx, dweight, dbias;

  friend bool operator==(NormOutput const&, NormOutput const&) = default;
};

keel::NormMoments* moments_in(Array<float> const& room) {
  return reinterpret_cast<keel::NormMoments*>(room.data());
}

/// The residual stream is `X`, and all else is `T`.
template <bool Centred, keel::Element X = float, keel::Element T = X>
NormOutput normalise(Backend path, NormInput const& in, std::size_t offset = 0,
                     bool saving = false) {
  auto const x = array_of<X>(in.x, offset);
  auto const w = array_of<T>(in.weight, offset);
  auto const b = array_of<T>(in.bias);
  auto const dy = array_of<T>(in.dy);
  auto const y = output<T>(x.size(), offset);
  auto const dx = output<X>(x.size(), offset);
  auto const dw = output<T>(w.size());
  auto const db = output<T>(b.size());
  auto const mean = output(in.shape.rows);
  auto const rstd = output(in.shape.rows);
  auto const room = output(4 * in.shape.rows, offset);
  keel::NormMoments* const moments = saving ? moments_in(room) : nullptr;
  if constexpr (Centred) {
    keel::layer_norm(path, y.data(), x.data(), w.data(), b.data(), in.shape, in.eps,
                     {mean.data(), rstd.data(), moments});
    keel::layer_norm_backward(path, dx.data(), dw.data(), db.data(), dy.data(), x.data(), w.data(),
                              in.shape, in.eps, {.moments = moments});
  } else {
    keel::rms_norm(path, y.data(), x.data(), w.data(), in.shape, in.eps,
                   {mean.data(), rstd.data(), moments});
    keel::rms_norm_backward(path, dx.data(), dw.data(), dy.data(), x.data(), w.data(), in.shape,
                            in.eps, {.moments = moments});
  }
  return {reals(y), reals(mean), reals(rstd), reals(dx), reals(dw), reals(db)};
}

NormOutput plain_norm(bool centred, NormInput const& in) {
  auto const cols = static_cast<std::size_t>(in.shape.cols);
  auto const n = static_cast<double>(cols);
  NormOutput out{{}, {}, {}, {}, Reals(cols), Reals(in.bias.size())};
  for (std::int64_t row = 0; row < in.shape.rows; ++row) {
    Reals x = slice(in.x, row * in.shape.cols, in.shape.cols);
    Reals const dy = slice(in.dy, row * in.shape.cols, in.shape.cols);
    double const mean = centred ? dot(x, Reals(cols, 1)) / n : 0;
    for (double& value : x) value -= mean;
    double const rstd = 1 / std::sqrt(dot(x, x) / n + in.eps);
    double const level = centred ? dot(dy, in.weight) / n : 0;
    double slope = 0;
    for (std::size_t i = 0; i < cols; ++i) slope += dy[i] * in.weight[i] * (x[i] *= rstd) / n;
    for (std::size_t i = 0; i < cols; ++i) {
      out.y.push_back(x[i] * in.weight[i] + (in.bias.empty() ? 0 : in.bias[i]));
      out.dx.push_back(rstd * (dy[i] * in.weight[i] - level - x[i] * slope));
      out.dweight[i] += dy[i] * x[i];
      if (!in.bias.empty()) out.dbias[i] += dy[i];
    }
    out.mean.push_back(mean);
    out.rstd.push_back(rstd);
  }
  return out;
}

template <keel::Element X = float, keel::Element T = X>
void check_norm(NormInput const& in, NormOutput const& got, NormOutput const& want) {
  check_close<T>(got.y, want.y, largest(in.weight));
  check_close(got.rstd, want.rstd, 0);
  std::int64_t const cols = in.shape.cols;
  for (std::int64_t row = 0; row < in.shape.rows; ++row) {
    double const rstd = want.rstd[static_cast<std::size_t>(row)];
    check_close(slice(got.mean, row, 1), slice(want.mean, row, 1), 1 / rstd);
    check_close<X>(slice(got.dx, row * cols, cols), slice(want.dx, row * cols, cols),
                   rstd * largest(in.weight));
  }
  double const sum_size = largest(in.dy) * std::sqrt(static_cast<double>(in.shape.rows));
  check_close<T>(got.dweight, want.dweight, sum_size);
  check_close<T>(got.dbias, want.dbias, sum_size);
}

template <keel::Element X = float, keel::Element T = X>
NormInput norm_input(keel::NormShape shape, bool bias) {
  auto const seed = static_cast<unsigned>(shape.cols);
  return {shape,
          1e-5,
          noise<X>(shape.rows * shape.cols, seed, 3),
          noise<T>(shape.cols, seed + 1),
          noise<T>(bias ? shape.cols : 0, seed + 2),
          noise<T>(shape.rows * shape.cols, seed + 3)};
}

template <bool Centred>
void check_norm_references(char const* name, std::size_t count) {
  auto const cases = Reference::load("ops.json")[name].items();
  REQUIRE(cases.size() == count);
  for (Reference const& c : cases) {
    INFO(name << " " << c["name"].text());
    bool const bias = Centred && !c["bias"].is_null();
    NormInput const in{{c["shape"].at(0).integer(), c["shape"].at(1).integer()},
                       c["eps"].number(),
                       c["x"].numbers(),
                       c["weight"].numbers(),
                       bias ? c["bias"].numbers() : Reals{},
                       c["dy"].numbers()};
    Reference const exact = c["float64"];
    NormOutput const plain = plain_norm(Centred, in);  // PyTorch reports no statistics for RMSNorm.
    check_norm(in, normalise<Centred>(backend(), in),
               {exact["y"].numbers(), Centred ? exact["mean"].numbers() : plain.mean,
                Centred ? exact["rstd"].numbers() : plain.rstd, exact["dx"].numbers(),
                exact["dweight"].numbers(), bias ? exact["dbias"].numbers() : Reals{}});
  }
}

template <bool Centred, keel::Element X, keel::Element T>
void check_norm_shapes() {
  // 300 rows make more groups than one level of column sums takes.
  std::vector<keel::NormShape> shapes{{300, 131}, {0, 5}};
  for (std::int64_t const cols : row_widths()) shapes.push_back({cols < 8000 ? 9 : 2, cols});
  for (keel::NormShape const shape : shapes) {
    INFO(shape.rows << " x " << shape.cols);
    NormInput const in = norm_input<X, T>(shape, Centred);
    NormOutput const first = normalise<Centred, X, T>(backend(), in);
    check_norm<X, T>(in, first, plain_norm(Centred, in));
    for (Backend const& path : paths()) {
      INFO(describe(path));
      CHECK((normalise<Centred, X, T>(path, in, 1) == first));
      CHECK((normalise<Centred, X, T>(path, in, 0, true) == first));
    }
  }
}

template <bool Centred>
void check_norm_differences() {
  NormInput const in = norm_input({2, 6}, Centred);
  NormOutput const got = normalise<Centred>(backend(), in);
  auto const check = [&](Reals NormInput::* varied, Reals const& gradient) {
    check_differences(in.*varied, gradient, [&](Reals const& values) {
      NormInput moved = in;
      moved.*varied = values;
      return dot(normalise<Centred>(backend(), moved).y, in.dy);
    });
  };
  check(&NormInput::x, got.dx);
  check(&NormInput::weight, got.dweight);
  if (Centred) check(&NormInput::bias, got.dbias);
}

}  // namespace

TEST_CASE("the norms match PyTorch", "[reference]") {
  check_norm_references<true>("layer_norm", 14);
  check_norm_references<false>("rms_norm", 7);
}

TEST_CASE("LayerNorm from fp32 to fp16 is right and repeatable at any shape") {
  check_norm_shapes<true, float, half>();
}

TEST_CASE("RMSNorm in bf16 is right and repeatable at any shape") {
  check_norm_shapes<false, bfloat16, bfloat16>();
}

TEST_CASE("the norms have the gradients of their forward passes") {
  check_norm_differences<true>();
  check_norm_differences<false>();
}

TEST_CASE("LayerNorm keeps its digits under a large mean") {
  NormInput const in{{1, 4}, 1e-5, {40000, 40001, 40002, 40003}, Reals(4, 1), {}, Reals(4, 1)};
  check_close(normalise<true>(backend(), in).y, {-1.3416354, -0.4472118, 0.4472118, 1.3416354}, 0);
}

TEST_CASE("a constant row gives the bias, however small eps is") {
  for (double const value : {0.1F, -60000.0F, 3e38F}) {
    NormInput in = norm_input<float, half>({1, 777}, true);
    in.eps = 1e-12;
    in.x.assign(777, value);
    CHECK(normalise<true, float, half>(backend(), in).y == in.bias);
  }
}

TEST_CASE("the norms hold up to fp32's largest values") {
  for (auto const& [offset, size] : std::vector<std::pair<double, double>>{
           {0.0, 3.4e38}, {3e38, 1e33}, {0.0, 3e12}, {1e7, 3.0}}) {
    INFO(offset << " +- " << size);
    NormInput in = norm_input({2, 1500}, false);
    for (double& x : in.x) x = static_cast<float>(offset + x / 3 * size);
    check_norm(in, normalise<true>(backend(), in), plain_norm(true, in));
    check_norm(in, normalise<false>(backend(), in), plain_norm(false, in));
  }
}

TEST_CASE("a value that is not finite spoils its own row alone") {
  for (double const bad : {not_a_number(), -infinity()}) {
    NormInput in = norm_input({2, 40}, false);
    Reals const clean = normalise<true>(backend(), in).y;
    in.x[17] = bad;
    Reals const y = normalise<true>(backend(), in).y;
    check_close(slice(y, 0, 40), Reals(40, not_a_number()), 0);
    CHECK(slice(y, 40, 40) == slice(clean, 40, 40));
    CHECK(std::isnan(normalise<false>(backend(), in).y[17]));
  }
}

TEST_CASE("saved moments give the same bits on large rows, and NaN if they were never written") {
  for (double const offset : {1e6, 1e37}) {
    NormInput in = norm_input({3, 300}, false);
    for (double& value : in.x) value = static_cast<float>(offset * (1 + value * 1e-5));
    CHECK((normalise<true>(backend(), in, 0, true) == normalise<true>(backend(), in)));
    CHECK((normalise<false>(backend(), in, 0, true) == normalise<false>(backend(), in)));
  }
  NormInput const in = norm_input({3, 300}, true);
  auto const x = array_of(in.x);
  auto const w = array_of(in.weight);
  auto const dx = output(x.size());
  auto const backward = [&](Array<float> const& room) {
    keel::layer_norm_backward(backend(), dx.data(), nullptr, nullptr, x.data(), x.data(), w.data(),
                              in.shape, 1e-5, {.moments = moments_in(room)});
  };
  backward(array_of(Reals(12)));
  CHECK(std::ranges::all_of(reals(dx), [](double value) { return std::isnan(value); }));
  check_refused([&] { backward(dx); }, {"moments", "overlaps", "dx"});
}

TEST_CASE("LayerNorm works in place, adds to gradients and uses a lent workspace") {
  NormInput const in = norm_input({20, 1030}, true);
  NormOutput const apart = normalise<true>(backend(), in);
  auto const x = array_of(in.x);
  auto const w = array_of(in.weight);
  auto const dy = array_of(in.dy);
  auto const dx = array_of(apart.dx);
  auto const dw = array_of(apart.dweight);
  auto const db = array_of(apart.dbias);
  auto const room = output(static_cast<std::int64_t>(keel::norm_workspace_size(in.shape)));
  auto const backward = [&](float* to, keel::NormBackwardOptions const& options,
                            double eps = 1e-5) {
    keel::layer_norm_backward(backend(), to, dw.data(), db.data(), dy.data(), x.data(), w.data(),
                              in.shape, eps, options);
  };
  auto const doubled = [](Reals values) {
    for (double& value : values) value *= 2;
    return values;
  };
  backward(dx.data(), {.add_to_dx = true, .add_to_weight_grads = true, .workspace = room.span()});
  CHECK((reals(dx) == doubled(apart.dx) && reals(dw) == doubled(apart.dweight) &&
         reals(db) == doubled(apart.dbias)));
  keel::layer_norm_backward(backend(), dx.data(), nullptr, nullptr, dy.data(), x.data(), w.data(),
                            in.shape, 1e-5);
  CHECK(reals(dx) == apart.dx);
  backward(dy.data(), {});
  CHECK((reals(dy) == apart.dx && reals(dw) == apart.dweight));
  keel::layer_norm(backend(), x.data(), x.data(), w.data(), array_of(in.bias).data(), in.shape,
                   1e-5);
  CHECK(reals(x) == apart.y);

  check_refused([&] { backward(dx.data(), {.workspace = room.span().first(9)}); },
                {"workspace", "9 floats", "6180"});
  check_refused([&] { backward(dx.data(), {}, 0); }, {"eps", "is 0"});
  check_refused([&] { backward(x.data(), {}); }, {"layer_norm_backward's x", "overlaps"});
  check_refused([&] { keel::rms_norm(backend(), x.data(), x.data(), w.data(), {3, 0}, 1e-5); },
                {"cols", "is 0"});
}

}  // namespace test
