#pragma once

#include <concepts>
#include <string>
#include <type_traits>

#include <keel/math/scalar.hpp>
#include <keel/policy/detail/describe.hpp>
#include <keel/policy/facts.hpp>

namespace keel {

/// Gives the factor by which a finite step's gradients are multiplied.
template <class P>
concept ClipPolicy =
    std::is_trivially_copyable_v<P> && requires(P const policy, StepFacts const facts) {
      { policy.clip_factor(facts) } -> std::convertible_to<double>;
    };

/// Leaves gradients as they are. The default.
struct NoClip {
  [[nodiscard]] static char const* name() { return "NoClip"; }
  [[nodiscard]] KEEL_HD static double clip_factor(StepFacts const& /*facts*/) { return 1; }
};

/// Clips the norm of all gradients together, by PyTorch's formula.
struct ClipNorm {
  double max_norm = 1;

  [[nodiscard]] std::string describe() const {
    return describe_settings("ClipNorm", {{"max_norm", max_norm}});
  }
  // Zero means no clipping in some trainers and zero gradients in others, so it is refused.
  void validate() const {
    detail::check_setting("ClipNorm.max_norm", max_norm, max_norm > 0,
                          "finite and above 0 (leave ClipNorm out for no clipping)");
  }

  [[nodiscard]] KEEL_HD double clip_factor(StepFacts const& facts) const {
    return detail::least(1.0, max_norm / (facts.grad_norm + 1e-6));
  }
};

static_assert(ClipPolicy<NoClip> && ClipPolicy<ClipNorm>);

}  // namespace keel
