#pragma once

// The few types through which Lamb, Muon and the average are tested. Each costs build time.

#if defined(__CUDACC__)
#include <keel/muon.cuh>
#else
#include <keel/muon.hpp>
#endif

#include <cmath>
#include <deque>
#include <string>
#include <vector>

#include "support/model.hpp"
#include "support/reference.hpp"

namespace test {

using Recipe = keel::Optimizer<Backend, bfloat16, keel::Lamb, keel::Group<keel::Muon>,
                               keel::WeightAverage, keel::DynamicScale, keel::ClipNorm>;

/// Tensors named "0", "1" and so on.
template <keel::Element W>
struct Shaped {
  std::deque<Tensor<W>> tensors;
  keel::Parameters<bfloat16> params;

  Tensor<W>& add(std::vector<W> const& values, keel::Shape shape, keel::TensorOptions options = {},
                 std::size_t offset = 0) {
    Tensor<W>& tensor = tensors.emplace_back(values, offset);
    params.add(std::to_string(params.size()), tensor.weights.data(), tensor.grads.data(),
               std::move(shape), std::move(options));
    return tensor;
  }
};

inline std::vector<float> floats_of(Reference const& list) {
  std::vector<double> const values = list.numbers();
  return {values.begin(), values.end()};
}

/// The Frobenius norm of a - b.
template <std::floating_point A, std::floating_point B>
double distance(std::vector<A> const& a, std::vector<B> const& b) {
  REQUIRE(a.size() == b.size());
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) squares += std::pow(double{a[i]} - double{b[i]}, 2);
  return std::sqrt(squares);
}

}  // namespace test
