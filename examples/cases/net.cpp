#include "net.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <random>
#include <utility>

#include <keel/policy/dataset.hpp>

namespace cases {
namespace {

using Values = std::vector<float>;

constexpr int width = 32;
constexpr int hidden = 64;
constexpr std::size_t blocks = 2;

/// Of mean 0 and variance 1, and the same with every standard library.
template <std::uniform_random_bit_generator Generator>
float uniform(Generator& generator) {
  return std::sqrt(12.0F) * (static_cast<float>(generator() >> 8 & 0xffff) * 0x1p-16F - 0.5F);
}

/// factor * x W, row by row.
Values multiply(Values const& x, Net::Matrix const& m, float factor = 1) {
  Values const w(m.weights.begin(), m.weights.end());
  auto const rows = static_cast<std::size_t>(m.rows);
  auto const cols = static_cast<std::size_t>(m.cols);
  Values y(x.size() / rows * cols);
  for (std::size_t i = 0; i < x.size(); ++i)
    for (std::size_t j = 0; j < cols; ++j)
      y[i / rows * cols + j] += factor * x[i] * w[i % rows * cols + j];
  return y;
}

/// Writes W's gradient, and returns x's.
Values multiply_backward(Values const& dy, Values const& x, Net::Matrix& m, float factor = 1) {
  Values const w(m.weights.begin(), m.weights.end());
  auto const rows = static_cast<std::size_t>(m.rows);
  auto const cols = static_cast<std::size_t>(m.cols);
  Values dw(w.size());
  Values dx(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    float const* const out = &dy[i / rows * cols];
    std::size_t const row = i % rows * cols;
    for (std::size_t j = 0; j < cols; ++j) dw[row + j] += factor * x[i] * out[j];
    dx[i] = factor * std::inner_product(out, out + cols, &w[row], 0.0F);
  }
  std::ranges::copy(dw, m.grads.begin());
  return dx;
}

/// A LayerNorm with no weights.
struct Norm {
  Values y;
  Values inverse;  ///< Of each row's deviation.

  explicit Norm(Values x) : y(std::move(x)) {
    for (auto row = y.begin(); row != y.end(); row += width) {
      float const mean = std::accumulate(row, row + width, 0.0F) / width;
      std::for_each(row, row + width, [&](float& value) { value -= mean; });
      inverse.push_back(1 /
                        std::sqrt(std::inner_product(row, row + width, row, 0.0F) / width + 1e-5F));
      std::for_each(row, row + width, [&](float& value) { value *= inverse.back(); });
    }
  }

  void add_backward(Values const& dy, Values& dx) const {
    for (std::size_t at = 0; at < y.size(); at += width) {
      float const* const row = &dy[at];
      float const mean = std::accumulate(row, row + width, 0.0F) / width;
      float const along = std::inner_product(row, row + width, &y[at], 0.0F) / width;
      for (std::size_t i = at; i < at + width; ++i)
        dx[i] += inverse[at / width] * (dy[i] - mean - y[i] * along);
    }
  }
};

/// Returns the mean loss, and leaves its gradient times `scale` in place of the logits.
float cross_entropy(Values& logits, std::vector<std::int32_t> const& targets, float scale) {
  float const share = 1 / static_cast<float>(targets.size());
  float loss = 0;
  for (auto row = logits.begin(); std::int32_t const target : targets) {
    auto const end = row + Batch::classes;
    float const top = *std::max_element(row, end);
    float const total = top + std::log(std::accumulate(row, end, 0.0F, [&](float sum, float x) {
                          return sum + std::exp(x - top);
                        }));
    loss += share * (total - row[target]);
    for (int j = 0; j < Batch::classes; ++j)
      row[j] = scale * share * (std::exp(row[j] - total) - (j == target ? 1.0F : 0.0F));
    row = end;
  }
  return loss;
}

}  // namespace

Batch Batch::of(std::int64_t first, int count, std::uint64_t seed) {
  static auto const teacher = [] {
    std::mt19937 generator(7);
    std::array<std::array<float, features>, classes> rows{};
    for (auto& row : rows) std::ranges::generate(row, [&] { return uniform(generator); });
    return rows;
  }();
  Batch batch;
  for (std::int64_t sample = first; sample < first + count; ++sample) {
    std::minstd_rand generator(keel::Dataset{.seed = seed}.sample_seed(sample) >> 33);
    std::array<float, features> x{};
    std::ranges::generate(x, [&] { return uniform(generator); });
    std::array<float, classes> scores{};
    std::ranges::transform(teacher, scores.begin(), [&](auto const& row) {
      return std::abs(std::inner_product(x.begin(), x.end(), row.begin(), 0.0F)) +
             0.5F * uniform(generator);
    });
    batch.inputs.insert(batch.inputs.end(), x.begin(), x.end());
    batch.targets.push_back(
        static_cast<std::int32_t>(std::ranges::max_element(scores) - scores.begin()));
  }
  return batch;
}

void Batch::append(Batch const& other) {
  inputs.insert(inputs.end(), other.inputs.begin(), other.inputs.end());
  targets.insert(targets.end(), other.targets.begin(), other.targets.end());
}

Net::Net(NetOptions options) : options_(std::move(options)) {
  std::mt19937 generator(options_.seed);
  auto const add = [&](std::string const& name, int rows, int cols) {
    std::vector<keel::half> const zeros(static_cast<std::size_t>(rows) *
                                        static_cast<std::size_t>(cols));
    Matrix& m = matrices_.emplace_back(Matrix{name, rows, cols, zeros, zeros});
    for (keel::half& value : m.weights)
      value = uniform(generator) / std::sqrt(static_cast<float>(rows));
    params.add(name, m.weights.data(), m.grads.data(), {rows, cols});
  };
  add("embed.weight", Batch::features, width);
  for (std::size_t b = 0; b < blocks; ++b) {
    add("block" + std::to_string(b) + ".up.weight", width, hidden);
    add("block" + std::to_string(b) + ".down.weight", hidden, width);
  }
  add("head.weight", width, Batch::classes);
}

Net::Values Net::store(std::string const& name, Values const& values, bool gradient) const {
  Stored tensor = values;
  if (!options_.all_fp32 && !options_.in_fp32.contains(name))
    tensor = std::vector<keel::half>(values.begin(), values.end());
  if (watcher_) watcher_(name, tensor, gradient);
  return std::visit([](auto const& stored) { return Values(stored.begin(), stored.end()); },
                    tensor);
}

float Net::run(Batch const& batch, float scale) {
  auto const block = [](std::size_t b, char const* part) {
    return "block" + std::to_string(b) + part;
  };
  std::vector<Norm> norms;
  std::vector<Values> normed;
  std::vector<Values> active;
  Values stream = multiply(batch.inputs, matrices_.front(), options_.stream);
  for (std::size_t b = 0; b < blocks; ++b) {
    stream = store(block(b, ".ln.in"), stream);
    normed.push_back(store(block(b, ".ln.out"), norms.emplace_back(stream).y));
    Values up = multiply(normed[b], matrices_[1 + 2 * b]);
    for (float& value : up) value = value < 0 ? 0 : value;
    active.push_back(store(block(b, ".relu.out"), up));
    std::ranges::transform(stream, multiply(active[b], matrices_[2 + 2 * b], options_.stream),
                           stream.begin(), std::plus());
  }
  Norm const last(store("head.ln.in", stream));
  Values const features = store("head.ln.out", last.y);
  Values logits = store("logits", multiply(features, matrices_.back()));
  float const loss = cross_entropy(logits, batch.targets, scale);

  Values dstream(stream.size());
  last.add_backward(
      multiply_backward(store("logits.grad", logits, true), features, matrices_.back()), dstream);
  for (std::size_t b = blocks; b-- > 0;) {
    dstream = store(block(b, ".out.grad"), dstream, true);
    Values dup = multiply_backward(dstream, active[b], matrices_[2 + 2 * b], options_.stream);
    for (std::size_t i = 0; i < dup.size(); ++i) dup[i] = active[b][i] == 0 ? 0 : dup[i];
    norms[b].add_backward(
        multiply_backward(store(block(b, ".up.grad"), dup, true), normed[b], matrices_[1 + 2 * b]),
        dstream);
  }
  multiply_backward(store("embed.out.grad", dstream, true), batch.inputs, matrices_.front(),
                    options_.stream);
  return loss;
}

}  // namespace cases
