#pragma once

#include <string>

#include <keel/policy/detail/describe.hpp>

namespace keel {

/// Keeps an exponential average of the weights, in fp32, which each applied update moves.
///
/// It starts from the weights, and starts again where weights are initialised, loaded without one
/// or edited. `with_average` lends it to the model, and `ExportOptions::average` writes it.
struct WeightAverage {
  double decay = 0.999;  ///< The old average's share in the new one.

  [[nodiscard]] std::string describe() const {
    return describe_settings("WeightAverage", {{"decay", decay}});
  }
  void validate() const {
    detail::check_setting("WeightAverage.decay", decay, decay >= 0 && decay <= 1,
                          "between 0 and 1");
  }
};

namespace detail {

inline void require_average(bool has_average, char const* call) {
  if (!has_average) refuse(call, " needs keel::WeightAverage among the run's policies");
}

}  // namespace detail
}  // namespace keel
