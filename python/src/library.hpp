#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <functional>
#include <tuple>

#include <keel/math/detail/step/newton_schulz.hpp>

#include "borrowed.hpp"

namespace keel::python {

/// A matrix in a step's memory: its address, its type, its shape and its strides.
using MatrixView = std::tuple<std::uintptr_t, DType, std::array<int, 2>, std::array<int, 2>>;

/// What the tensor pass asks of PyTorch, so that the module links neither BLAS nor a communicator.
/// Each call enqueues.
struct Library {
  using View = MatrixView;

  bool has_bf16;  ///< Whether products in bf16 are the quicker.
  /// (to, c, a, b, beta, alpha): to = beta c + alpha a b. With a `beta` of 0, c is not read.
  std::function<void(View, View, View, View, double, double)> product;
  /// (to, from, eps): to = from / max(its Frobenius norm, eps).
  std::function<void(View, View, double)> normalise;
  /// (to, from, factor).
  std::function<void(View, View, double)> scale;
  /// (to, amount): adds it to every element.
  std::function<void(View, double)> add;

  // `detail::PeerExchange`'s, on the addresses of floats.
  std::function<void(std::uintptr_t, std::int64_t)> all_reduce;
  std::function<void(std::uintptr_t, std::uintptr_t, std::int64_t)> all_to_all;
  std::function<void(std::uintptr_t, std::int64_t, int)> broadcast;
};

}  // namespace keel::python

template <>
class keel::detail::Products<keel::python::Borrowed> {
 public:
  explicit Products(python::Library const& library) : library_(library) {}

  template <std::invocable<float> Work>
  void with_type(DType narrowest, Work work) const {
    library_.has_bf16&& narrowest == DType::bf16 ? work(bfloat16{}) : work(0.0F);
  }

  template <Element T>
  void normalise(Matrix<T> const& x, Matrix<float> const& from, double eps) const {
    library_.normalise(view(x), view(from), eps);
  }

  template <Element T>
  void gram(Matrix<T> const& a, Matrix<T> const& x) const {
    library_.product(view(a), view(a), view(x, x.tall()), view(x, !x.tall()), 0, 1);
  }

  /// In bf16 it leaves the identity's term to the next `multiply`, which saves a rounding.
  template <Element T>
  void quadratic(Matrix<T> const& p, Matrix<T> const& a, std::array<double, 3> const& terms) {
    library_.product(view(p), view(a), view(a), view(a), terms[1], terms[2]);
    if constexpr (std::same_as<T, float>)
      library_.add(view(Matrix<T>{p.data, p.rows, 1, p.stride + 1}), terms[0]);
    else
      identity_ = terms[0];
  }

  template <Element T>
  void multiply(Matrix<T> const& y, Matrix<T> const& p, Matrix<T> const& x) const {
    library_.product(view(y), view(x), view(x.tall() ? x : p), view(x.tall() ? p : x), identity_,
                     1);
  }

  template <Element T>
  void scale(Matrix<float> const& to, Matrix<T> const& x, double factor) const {
    library_.scale(view(to), view(x), factor);
  }

 private:
  template <Element T>
  static python::MatrixView view(Matrix<T> const& x, bool turned = false) {
    std::uintptr_t const address = python::address_of(x.data);
    if (turned) return {address, dtype_of<T>, {x.columns, x.rows}, {1, x.stride}};
    return {address, dtype_of<T>, {x.rows, x.columns}, {x.stride, 1}};
  }

  python::Library const& library_;
  double identity_ = 0;
};
