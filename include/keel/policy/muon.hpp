#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <cstdint>
#include <string>

#include <keel/math/detail/step/newton_schulz.hpp>
#include <keel/math/tensor_rule.hpp>
#include <keel/policy/rules.hpp>

// `Muon` with no matrix products. muon.hpp adds the CPU's, and muon.cuh CUDA's.
namespace keel {

/// What `Muon` multiplies a matrix's rate by, given its rows (outputs) and columns (inputs).
enum class MuonScale : std::uint8_t {
  original,         ///< sqrt(max(1, rows / columns)).
  match_rms_adamw,  ///< 0.2 sqrt(max(rows, columns)), so that AdamW's rate and decay carry over.
  spectral,         ///< sqrt(rows / columns).
};

/// The enumerator's name.
constexpr char const* name_of(MuonScale scale) {
  if (scale == MuonScale::original) return "original";
  return scale == MuonScale::spectral ? "spectral" : "match_rms_adamw";
}

/// Steps along a matrix's momentum after orthogonalising it, with decoupled weight decay. It is for
/// hidden layers' weights: leave embeddings, output layers and vectors to `AdamW`. The defaults are
/// PyTorch's. Slot: the momentum.
///
/// A tensor's first dimension is its outputs and all others its inputs, as for a convolution.
/// Its products need `<keel/muon.hpp>` on the CPU, and `<keel/muon.cuh>` on CUDA.
struct Muon {
  double lr = 1e-3;
  double momentum = 0.95;
  double weight_decay = 0.1;
  bool nesterov = true;
  MuonScale scale = MuonScale::original;
  bool transposed = false;  ///< The outputs are the last dimension, as in GPT-2's checkpoints.
  /// The proportions of matrices that are fused along the outputs, and are to be orthogonalised
  /// apart: {1, 1, 1} for a QKV projection, or {4, 1, 1} with four query heads to each key head.
  std::array<int, 4> split = {};
  int iterations = 5;
  std::array<double, 3> polynomial = {3.4445, -4.775,
                                      2.0315};  ///< X becomes aX + bXX'X + c(XX')²X.
  double eps = 1e-7;  ///< The least that a matrix is divided by, in place of its norm.
  /// The type in which CUDA iterates: bf16 or f32. CBLAS, and GPUs before Ampere, have only f32.
  DType precision = DType::bf16;
  /// A tensor is a stack of separate matrices in its last two dimensions, as experts' weights are.
  bool stacked = false;

  static constexpr int slots = 1;
  static constexpr unsigned second_moments = 0;
  static constexpr double max_gradient = 0x1p126;

  template <Backend B>
  using Context = detail::Products<B>;

  /// One tensor's settings for one step.
  struct Coefficients {
    detail::Average memory;
    detail::Average ahead;  ///< Of the new momentum and the gradient.
    float lr;
    float decay;
  };

  [[nodiscard]] static char const* name() { return "Muon"; }
  [[nodiscard]] std::string describe() const {
    using detail::concat;
    return describe_settings(
        name(), {{"lr", lr},
                 {"momentum", momentum},
                 {"weight_decay", weight_decay},
                 {"nesterov", nesterov},
                 {"scale", name_of(scale)},
                 {"transposed", transposed},
                 {"split", split_text()},
                 {"iterations", iterations},
                 {"polynomial", concat(polynomial[0], ", ", polynomial[1], ", ", polynomial[2])},
                 {"eps", eps},
                 {"precision", name_of(precision)},
                 {"stacked", stacked}});
  }
  void validate() const {
    using detail::check_setting, detail::refuse;
    detail::check_coefficient("Muon.lr", lr);
    detail::check_beta("Muon.momentum", momentum);
    detail::check_coefficient("Muon.weight_decay", weight_decay);
    if (scale > MuonScale::spectral) refuse("Muon.scale is the unknown ", static_cast<int>(scale));
    for (int const share : split) detail::check_at_least("each of Muon.split", share, 0);
    if (shares() > 1 && std::ranges::count(split, 0) + 1 == std::ssize(split)) {
      refuse("Muon.split is ", split_text(),
             ", but takes a proportion for each matrix: three equal ones are {1, 1, 1}");
    }
    check_setting("Muon.iterations", iterations, iterations >= 0 && iterations <= 100,
                  "between 0 and 100");
    for (double const term : polynomial) {
      check_setting("each of Muon.polynomial", term, std::abs(term) <= detail::max_coefficient,
                    "between -2^126 and 2^126");
    }
    check_setting("Muon.eps", eps, eps >= 0x1p-126 && eps <= detail::max_coefficient,
                  "between 2^-126 and 2^126");
    if (precision != DType::bf16 && precision != DType::f32)
      refuse("Muon.precision must be DType::bf16 or DType::f32, but is ", name_of(precision));
  }

  [[nodiscard]] KEEL_HD Coefficients prepare(RuleStep step) const {
    return {detail::Average::with(momentum), detail::Average::with(nesterov ? momentum : 1),
            static_cast<float>(step.lr),
            step.decay ? static_cast<float>(step.lr * weight_decay) : 0.0F};
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static V direction(Coefficients const& c, V /*weight*/, V grad, V* slot) {
    return c.ahead(c.memory(slot[0], grad), grad);
  }

  /// @throws std::invalid_argument for a shape that is no matrix, or that `split` does not divide.
  [[nodiscard]] std::int64_t workspace(Shape const& shape) const {
    return detail::newton_schulz_floats(matrix_of(shape, nullptr));
  }

  template <Backend B>
  void transform(Context<B>& products, WholeTensor const& tensor) const {
    detail::Matrix<float> matrix = matrix_of(tensor.shape, tensor.values);
    for (; matrix.data != tensor.values + tensor.count; matrix.data += matrix.count())
      orthogonalise<B>(products, matrix, tensor.workspace);
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE static void apply(Coefficients const& c, V& weight, V grad, V* slot,
                                        V direction) {
    slot[0] = c.memory(slot[0], grad);
    weight -= math::fma(c.lr, direction, c.decay * weight);
  }

 private:
  template <Backend B>
  void orthogonalise(Context<B>& products, detail::Matrix<float> const& whole,
                     float* scratch) const {
    std::int64_t const unit = (transposed ? whole.columns : whole.rows) / shares();
    std::int64_t first = 0;
    for (int const share : shares() > 1 ? split : decltype(split){1}) {
      if (share == 0) continue;
      auto const outputs = static_cast<int>(share * unit);
      detail::Matrix<float> part = whole;
      part.data += first * (transposed ? 1 : whole.stride);
      (transposed ? part.columns : part.rows) = outputs;
      double const inputs = transposed ? part.rows : part.columns;
      products.with_type(precision, [&](auto type) {
        detail::newton_schulz<decltype(type)>(
            products, {polynomial, iterations, eps, gain(outputs, inputs)}, part, scratch);
      });
      first += outputs;
    }
  }

  [[nodiscard]] std::string split_text() const {
    std::string text;
    for (int const share : split)
      if (share != 0) text += detail::concat(text.empty() ? "" : ", ", share);
    return "{" + text + "}";
  }

  [[nodiscard]] std::int64_t shares() const {
    std::int64_t sum = 0;
    for (int const share : split) sum += share;
    return detail::greatest<std::int64_t>(sum, 1);
  }

  [[nodiscard]] double gain(double outputs, double inputs) const {
    if (scale == MuonScale::match_rms_adamw)
      return 0.2 * std::sqrt(detail::greatest(outputs, inputs));
    return std::sqrt(detail::greatest(outputs / inputs, scale == MuonScale::original ? 1.0 : 0.0));
  }

  [[nodiscard]] detail::Matrix<float> matrix_of(Shape const& shape, float* values) const {
    using detail::refuse;
    if (shape.dims.size() < 2) {
      refuse("Muon needs two dimensions or more, but the shape is ", to_string(shape),
             "; give Parameters the whole shape, and leave vectors to AdamW");
    }
    Shape one = shape;
    if (stacked) one.dims.erase(one.dims.begin(), one.dims.end() - 2);
    std::int64_t const outputs = transposed ? one.dims.back() : one.dims.front();
    std::int64_t const inputs =
        detail::checked_count(name(), one) / detail::greatest<std::int64_t>(outputs, 1);
    if (detail::greatest(outputs, inputs) > INT_MAX)
      refuse("Muon takes fewer than 2^31 rows and columns, but the shape is ", to_string(shape));
    if (outputs % shares() != 0) {
      refuse("Muon.split is ", split_text(), ", which does not divide the ", outputs,
             " outputs of the shape ", to_string(shape), "; see also Muon.transposed");
    }
    auto const columns = static_cast<int>(transposed ? outputs : inputs);
    return {values, static_cast<int>(transposed ? inputs : outputs), columns, columns};
  }
};

static_assert(TensorRule<Muon>);

}  // namespace keel
