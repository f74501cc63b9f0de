#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/core/parameters.hpp>
#include <keel/policy/detail/step_settings.hpp>

namespace keel::detail {

/// Each group's rule, and each tensor's group. Group 0 has the empty name.
class GroupTable {
 public:
  [[gnu::cold]] GroupTable(TensorList const& tensors, std::vector<GroupSettings> groups)
      : groups_(std::move(groups)), by_tensor_(tensors.all().size()) {
    for (GroupSettings const& group : groups_) {
      if (!numbers_.emplace(group.name, numbers_.size()).second)
        refuse("the group '", group.name, "' is given twice");
    }
    std::vector<std::size_t> members(groups_.size());
    for (std::size_t i = 0; Tensor const& tensor : tensors.all()) {
      auto const found = numbers_.find(tensor.options.group);
      if (found == numbers_.end()) {
        refuse("'", tensor.name, "' is in the group '", tensor.options.group,
               "', but no keel::Group has that name");
      }
      ++members[by_tensor_[i++] = found->second];
    }
    for (std::size_t group = 1; group < groups_.size(); ++group) {
      if (members[group] == 0) refuse("no tensor is in the group '", groups_[group].name, "'");
    }
  }

  [[nodiscard]] std::vector<GroupSettings> const& all() const { return groups_; }
  [[nodiscard]] std::size_t number_of(std::size_t tensor) const { return by_tensor_[tensor]; }
  [[nodiscard]] GroupSettings const& of(std::size_t tensor) const {
    return groups_[by_tensor_[tensor]];
  }
  [[nodiscard]] GroupSettings const& of(Segment const& segment) const {
    return of(static_cast<std::size_t>(segment.tensor));
  }

  void check_slot(std::string_view name, std::size_t tensor, int slot) const {
    if (slot >= 0 && slot < of(tensor).slots) return;
    refuse("'", name, "' has ", of(tensor).slots, " slot(s), so there is no slot ", slot);
  }

  /// Changes a group's settings, and returns its number.
  std::size_t replace(GroupSettings const& group, bool has_user_rate) {
    auto const found = numbers_.find(group.name);
    if (found == numbers_.end()) refuse("there is no group named '", group.name, "'");
    GroupSettings& was = groups_[found->second];
    if (group.rule != was.rule) {
      refuse("the group '", group.name, "' has the rule ", was.kind,
             ", which set_group cannot change to ", group.kind);
    }
    if (group.slots != was.slots) {
      refuse("the new settings of group '", group.name, "' use ", group.slots, " slot(s), but ",
             was.slots, " were allocated");
    }
    if (has_user_rate && found->second == 0 && group.lr != was.lr) {
      refuse("set_lr governs the optimizer's rate now, so set_group must leave its lr at ", was.lr,
             ", not ", group.lr);
    }
    if (has_user_rate) check_proportion(group);
    was = group;
    return found->second;
  }

  /// Refuses a rate that cannot follow one which the user sets.
  void check_proportion(GroupSettings const& group) const {
    if (groups_[0].lr != 0 || group.lr == 0) return;
    refuse(
        "set_lr keeps each group's rate in proportion to the optimizer's, but that is 0 and "
        "group '",
        group.name, "' has ", group.lr);
  }

  /// The named groups' settings, a line for each.
  [[nodiscard]] std::string describe() const {
    std::string text;
    for (std::size_t group = 1; group < groups_.size(); ++group)
      text +=
          with_prefix(concat("group '", groups_[group].name, "': "), groups_[group].description);
    return text;
  }

 private:
  std::vector<GroupSettings> groups_;
  std::vector<std::size_t> by_tensor_;
  std::map<std::string, std::size_t, std::less<>> numbers_;
};

}  // namespace keel::detail
