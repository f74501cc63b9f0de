#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include <keel/core/shape.hpp>
#include <keel/math/update.hpp>

// Rules that need a whole tensor. Their pass runs between the verdict and the update.
namespace keel {

/// The L2 norms of a whole tensor, whichever ranks hold it. No back end, thread count or sharding
/// changes their bits. Both are NaN if an element of either is not finite.
struct DirectionNorms {
  double weight;  ///< At the precision of its master.
  double direction;
};

/// A whole tensor's direction, on the one rank that is to transform it.
struct WholeTensor {
  std::string_view name;
  Shape const& shape;
  float* values;  ///< In the back end's memory, row-major. The result replaces them.
  std::int64_t count;
  float* workspace;  ///< As many as the rule's `workspace` has asked for, also in that memory.
};

namespace detail {

template <class R>
concept HasDirection =
    UpdateRule<R> && requires(typename R::Coefficients const coefficients, Lanes<Scalar> value) {
      { R::direction(coefficients, value, value, &value) } -> std::same_as<Lanes<Scalar>>;
    };

template <class R>
concept Adapts = HasDirection<R> && requires(typename R::Coefficients const coefficients) {
  { R::adapt(coefficients, DirectionNorms{}) } -> std::same_as<typename R::Coefficients>;
};

template <class R>
concept Transforms = UpdateRule<R> && TakesDirection<R>;

}  // namespace detail

/// An `UpdateRule` that looks at a whole tensor before it changes any element.
///
/// Its static `V direction(coefficients, weight, grad, slot)` gives what an element would step
/// along. The gradient is unscaled and clipped, and `slot` points to copies. It has one or both of:
///
/// - `static Coefficients adapt(Coefficients, DirectionNorms)`, whose result the update uses.
/// - `transform(backend, WholeTensor const&) const`, which runs on the host and queues work that
///   rewrites the directions. `apply` then takes its element's as a fifth argument. If any is not
///   finite, the whole tensor keeps its weights and slots.
///
/// Optional members for a transform: `workspace(shape)`, the floats of scratch that it needs, which
/// throws std::invalid_argument for a shape that it cannot take; and a type `Context<B>`, such as a
/// library's handle, which is made once from the back end and is passed in its place.
template <class R>
concept TensorRule = detail::Adapts<R> || detail::Transforms<R>;

}  // namespace keel
