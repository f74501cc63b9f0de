#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <keel/io/detail/deepspeed/muon_tensors.hpp>
#include <keel/policy/muon.hpp>
#include <keel/policy/options.hpp>

// The two rules of a DeepSpeed config that names Muon. To run them, add muon.hpp or muon.cuh.
namespace keel {

/// `Muon` for the tensors that DeepSpeed gives it, and `Others` for the rest.
template <UpdateRule Others>
struct MuonWith {
  Muon muon;
  Others others;  ///< The optimizer's own rule, whose rate a step reports.

  [[nodiscard]] static char const* name() { return "Muon"; }
  [[nodiscard]] std::string describe() const { return muon.describe() + detail::describe(others); }
  void validate() const {
    muon.validate();
    detail::validate(others);
  }

  /// A copy in which Muon's tensors are in its groups. They are those of two dimensions or more,
  /// with neither "embed" nor "lm_head" in their names, that are in no group yet. The group is
  /// "muon" for a matrix or a convolution's four dimensions, and else "muon stacks".
  template <Element T>
  [[nodiscard]] static Parameters<T> assign(Parameters<T> const& params) {
    return detail::deepspeed::MuonTensors<T>(params);
  }

  /// The groups that a result of `assign` needs.
  /// @throws std::invalid_argument if there are none, for then `others` would train the whole
  /// model.
  template <Element T>
  [[nodiscard]] std::vector<Group<Muon>> groups(Parameters<T> const& assigned) const {
    using namespace detail::deepspeed;
    std::vector<Group<Muon>> list;
    for (bool const stacked : {false, true}) {
      auto const is_member = [&](detail::Tensor const& tensor) {
        return tensor.options.group == muon_group(stacked);
      };
      if (std::ranges::none_of(tensors_of(assigned).all(), is_member)) continue;
      list.push_back({muon_group(stacked), muon});
      list.back().rule.stacked = stacked;
    }
    if (!list.empty()) return list;
    detail::refuse("the config asks for Muon, but none of the ", assigned.size(),
                   " tensors is for it; give Parameters each matrix's whole shape, no group, and a "
                   "name with neither 'embed' nor 'lm_head'");
  }
};

}  // namespace keel
