#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <utility>

#include <keel/core/backend.hpp>

namespace keel::detail {

/// Row-major, in a back end's memory.
template <Element T>
struct Matrix {
  T* data;
  int rows;
  int columns;
  int stride;  ///< From one row to the next.

  [[nodiscard]] KEEL_HD std::int64_t count() const { return std::int64_t{rows} * columns; }
  [[nodiscard]] KEEL_HD bool tall() const { return rows > columns; }
  [[nodiscard]] KEEL_HD int side() const { return least(rows, columns); }
  [[nodiscard]] KEEL_HD T* row(std::int64_t index) const { return data + index * stride; }
};

/// A back end's matrix products. Each enqueues. A wide X has the Gram matrix A = XX' and is
/// multiplied from the left, and a tall one has X'X and is multiplied from the right.
///
///   with_type(dtype, work)              calls `work` with a value of that type, or of `float`
///   normalise(x, from, eps)             x = from / max(its Frobenius norm, eps)
///   gram(a, x)
///   quadratic(p, a, terms)              p = terms[0] I + terms[1] A + terms[2] AA
///   multiply(y, p, x)
///   scale(to, x, factor)                to = factor * x
///
/// In bf16, and only there, the result of a `quadratic` serves nothing but the next `multiply`.
template <Backend B>
class Products {
  static_assert(sizeof(B) == 0,
                "keel: Muon needs matrix products. For keel::Cpu include <keel/muon.hpp> and link "
                "keel::muon; for keel::Cuda include <keel/muon.cuh> and link keel::cuda_muon.");
};

struct NewtonSchulz {
  std::array<double, 3> terms;
  int iterations;
  double eps;
  double gain;  ///< Of the result.
};

/// Room for `count` elements, after which the next array is aligned for any library.
constexpr std::int64_t padded_for_products(std::int64_t count) { return ceil_div(count, 64) * 64; }

/// The workspace for a matrix, or for any part of it.
inline std::int64_t newton_schulz_floats(Matrix<float> const& matrix) {
  return 2 * padded_for_products(matrix.count()) +
         2 * padded_for_products(std::int64_t{matrix.side()} * matrix.side());
}

/// How many iterations share one product with X. A further one costs four products of the Gram
/// matrix's size, which pays from twice as long as wide. Each also multiplies that matrix's
/// rounding by about 12: fp32 has the digits for three, and bf16 has none to spare.
template <Element T>
int iterations_at_once(Matrix<T> const& x) {
  return std::same_as<T, float> && greatest(x.rows, x.columns) / 2 >= x.side() ? 3 : 1;
}

/// The one factor that does to X what `iterations` do, which is returned in one of `squares`.
/// Polynomials of A commute, so the next X, PX, has the Gram matrix PPA and need not be formed.
/// Past one iteration `spare` must have room for two Gram matrices.
template <Element T, Backend B>
Matrix<T> factor_for(Products<B>& products, std::array<double, 3> const& terms, int iterations,
                     Matrix<T> const& x, std::array<Matrix<T>, 2> const& squares, T* spare) {
  auto [total, scratch] = squares;
  Matrix<T> gram{spare, x.side(), x.side(), x.side()};
  Matrix<T> other{spare + gram.count(), x.side(), x.side(), x.side()};
  products.gram(gram, x);
  products.quadratic(total, gram, terms);
  for (int i = 1; i < iterations; ++i) {
    products.gram(scratch, i == 1 ? total : other);
    products.multiply(other, scratch, gram);
    std::swap(gram, other);
    products.quadratic(other, gram, terms);
    // Rounded, they no longer quite commute: the earlier factors must stay next to X.
    products.multiply(scratch, x.tall() ? total : other, x.tall() ? other : total);
    std::swap(total, scratch);
  }
  return total;
}

/// Brings a matrix's singular values near 1, in place, with products of type `T`.
template <Element T, Backend B>
void newton_schulz(Products<B>& products, NewtonSchulz const& settings, Matrix<float> const& matrix,
                   float* workspace) {
  auto const take = [&](int rows, int columns) {
    Matrix<T> const next{reinterpret_cast<T*>(workspace), rows, columns, columns};
    workspace += padded_for_products(next.count());
    return next;
  };
  Matrix<T> x = take(matrix.rows, matrix.columns);
  Matrix<T> next = take(matrix.rows, matrix.columns);
  std::array const squares{take(x.side(), x.side()), take(x.side(), x.side())};
  products.normalise(x, matrix, settings.eps);
  for (int left = settings.iterations; left > 0;) {
    // The short group goes first, since later iterations magnify its error.
    int const group = (left - 1) % iterations_at_once(x) + 1;
    products.multiply(next, factor_for(products, settings.terms, group, x, squares, next.data), x);
    std::swap(x, next);
    left -= group;
  }
  products.scale(matrix, x, settings.gain);
}

}  // namespace keel::detail
