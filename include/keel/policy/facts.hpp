#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/policy/detail/describe.hpp>

namespace keel {

/// What policies are told about the step being decided. Later releases may add fields.
struct StepFacts {
  double loss = 0;  ///< Meaningful if `has_loss`.
  bool has_loss = false;
  double grad_norm = 0;         ///< Unscaled, before clipping.
  double max_grad = 0;          ///< The largest finite magnitude, unscaled.
  std::int64_t non_finite = 0;  ///< Gradient elements that are infinite or NaN.
  double loss_scale = 1;        ///< The scale that these gradients carry.
  std::int64_t updates = 0;     ///< Steps applied before this one.
  std::int64_t step = 1;        ///< This step's number, as its report gives it.
  /// The largest finite magnitude as the model stored it, scale included: in an engine, of any
  /// micro-batch.
  double max_stored = 0;
};

/// What a state's optional `fields(field)` calls with the name of each member, so that a checkpoint
/// stores numbers by name and not the state's bytes.
template <class F>
concept FieldVisitor = requires(F field, double real, std::int64_t count) {
  field("name", real);
  field("name", count);
};

namespace detail {

struct NoState {};

/// Settings plus a `State`, both of which can be copied to a device. `start()` runs on the host.
template <class P>
concept Stateful = std::is_trivially_copyable_v<P> &&
                   std::is_trivially_copyable_v<typename P::State> && requires(P const policy) {
                     { policy.start() } -> std::same_as<typename P::State>;
                   };

}  // namespace detail
}  // namespace keel
