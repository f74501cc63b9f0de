#pragma once

#include <cblas.h>

#include <array>
#include <cmath>
#include <concepts>

#include <keel/cpu/backend.hpp>
#include <keel/math/detail/step/newton_schulz.hpp>

namespace keel::detail {

/// Symmetric results are computed as their lower half, which is half the work. The loops between
/// the products take one thread: OpenMP's would go on spinning against the library's own.
template <>
class Products<Cpu> {
 public:
  using Floats = Matrix<float>;

  explicit Products(Cpu /*backend*/) {}

  template <std::invocable<float> Work>
  static void with_type(DType /*narrowest*/, Work work) {
    work(0.0F);
  }

  static void normalise(Floats const& x, Floats const& from, double eps) {
    double squares = 0;
    for (int r = 0; r < from.rows; ++r)
      squares += cblas_dsdot(from.columns, from.row(r), 1, from.row(r), 1);
    scale(x, from, 1 / greatest(std::sqrt(squares), eps));
  }

  static void gram(Floats const& a, Floats const& x) {
    cblas_ssyrk(CblasRowMajor, CblasLower, x.tall() ? CblasTrans : CblasNoTrans, a.rows,
                greatest(x.rows, x.columns), 1, x.data, x.stride, 0, a.data, a.stride);
    mirror(a);
  }

  static void quadratic(Floats const& p, Floats const& a, std::array<double, 3> const& terms) {
    scale(p, a, terms[1]);
    for (int i = 0; i < p.rows; ++i) p.row(i)[i] += static_cast<float>(terms[0]);
    cblas_ssyrk(CblasRowMajor, CblasLower, CblasNoTrans, a.rows, a.rows,
                static_cast<float>(terms[2]), a.data, a.stride, 1, p.data, p.stride);
    mirror(p);
  }

  static void multiply(Floats const& y, Floats const& p, Floats const& x) {
    Floats const& left = x.tall() ? x : p;
    Floats const& right = x.tall() ? p : x;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, y.rows, y.columns, p.rows, 1, left.data,
                left.stride, right.data, right.stride, 0, y.data, y.stride);
  }

  static void scale(Floats const& to, Floats const& x, double factor) {
    for (int r = 0; r < x.rows; ++r) {
      float const* const from = x.row(r);
      float* const out = to.row(r);
#if defined(_OPENMP)
#pragma omp simd
#endif
      for (int c = 0; c < x.columns; ++c) out[c] = static_cast<float>(factor * from[c]);
    }
  }

 private:
  /// Copies the lower half to the upper, in tiles that fit the cache.
  static void mirror(Floats const& a) {
    constexpr int tile = 16;
    for (int top = 0; top < a.rows; top += tile) {
      for (int r = top + 1; r < a.rows; ++r) {
        for (int c = top; c < least(top + tile, r); ++c) a.row(c)[r] = a.row(r)[c];
      }
    }
  }
};

}  // namespace keel::detail
