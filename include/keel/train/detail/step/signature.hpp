#pragma once

#include <string>

#include <keel/core/parameters.hpp>
#include <keel/policy/detail/describe.hpp>
#include <keel/policy/detail/resolve.hpp>

// What ranks must agree on, a line for each thing.
namespace keel::detail {

template <PolicySet P>
std::string signature(P const& policies) {
  auto const& judges = policies.judges;
  return describe(policies.rule) + describe(judges.scale) + describe(judges.detector) +
         describe(judges.clip) + describe(judges.schedule) + describe(policies.state) +
         lines("Options", {{"skip_budget", policies.options.skip_budget}});
}

template <UpdateRule Rule>
std::string signature(std::vector<Group<Rule>> const& groups) {
  std::string text;
  for (Group<Rule> const& group : groups) {
    std::string const settings = describe(group.rule);
    for (std::size_t at = 0, end = 0; at < settings.size(); at = end) {
      end = settings.find('\n', at) + 1;
      text += concat("group '", group.name, "': ", settings.substr(at, end - at));
    }
  }
  return text;
}

inline std::string signature(TensorList const& tensors) {
  std::string text;
  for (Tensor const& t : tensors.all()) {
    text +=
        concat("tensor '", t.name, "' ", to_string(t.shape), ", ", name_of(t.weight_type), " with ",
               name_of(t.grad_type), " gradients, ", t.declared ? "declared" : "borrowed",
               t.options.frozen ? ", frozen" : "", t.options.decay ? "" : ", no decay", ", group '",
               t.options.group, "', unit '", t.options.unit, "'\n");
  }
  return text;
}

}  // namespace keel::detail
