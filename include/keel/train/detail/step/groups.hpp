#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <keel/core/parameters.hpp>
#include <keel/policy/detail/decide.hpp>

namespace keel::detail {

/// The rule's settings for each group, and each tensor's group. Group 0 has the empty name.
template <UpdateRule Rule>
class GroupTable {
 public:
  GroupTable(TensorList const& tensors, Rule const& base, std::vector<Group<Rule>> const& groups)
      : names_{""}, rules_{base} {
    for (Group<Rule> const& group : groups) {
      if (group.name.empty()) refuse("a Group has an empty name");
      if (find(group.name) != names_.size()) refuse("the group '", group.name, "' is given twice");
      check(group.name, group.rule);
      names_.push_back(group.name);
      rules_.push_back(group.rule);
    }
    std::vector<bool> used(names_.size());
    for (Tensor const& tensor : tensors.all()) {
      std::size_t const group = find(tensor.options.group);
      if (group == names_.size()) {
        refuse("'", tensor.name, "' is in the group '", tensor.options.group,
               "', but no keel::Group has that name");
      }
      used[group] = true;
      tensors_.push_back({static_cast<std::int32_t>(group), tensor.options.decay, false});
    }
    for (std::size_t group = 1; group < names_.size(); ++group) {
      if (!used[group]) refuse("no tensor is in the group '", names_[group], "'");
    }
    for (Rule const& rule : rules_) slots_.push_back(slots_used(rule));
  }

  [[nodiscard]] std::vector<Rule> const& rules() const { return rules_; }

  [[nodiscard]] std::vector<Group<Rule>> named() const {
    std::vector<Group<Rule>> groups;
    for (std::size_t i = 1; i < names_.size(); ++i) groups.push_back({names_[i], rules_[i]});
    return groups;
  }

  /// By tensor, with none active.
  [[nodiscard]] std::vector<TensorSettings> const& tensors() const { return tensors_; }

  [[nodiscard]] int slots_of(std::size_t tensor) const {
    return slots_[static_cast<std::size_t>(tensors_[tensor].group)];
  }

  void check_slot(std::string_view name, std::size_t tensor, int slot) const {
    if (slot >= 0 && slot < slots_of(tensor)) return;
    refuse("'", name, "' has ", slots_of(tensor), " slot(s), so there is no slot ", slot);
  }

  /// Changes a group's settings, and returns its number.
  std::size_t replace(std::string_view name, Rule const& rule, bool has_user_rate) {
    std::size_t const group = find(name);
    if (group == names_.size()) refuse("there is no group named '", name, "'");
    check(name, rule);
    if (slots_used(rule) != slots_[group]) {
      refuse("the new settings of group '", name, "' use ", slots_used(rule), " slot(s), but ",
             slots_[group], " were allocated");
    }
    if (has_user_rate && group == 0 && rule.lr != rules_[0].lr) {
      refuse("set_lr governs the optimizer's rate now, so set_group must leave its lr at ",
             rules_[0].lr, ", not ", rule.lr);
    }
    std::vector<Rule> changed = rules_;
    changed[group] = rule;
    if (has_user_rate) check_proportions(changed);
    rules_ = std::move(changed);
    return group;
  }

  /// Refuses rates that cannot all follow one which the user sets.
  void check_proportions(std::vector<Rule> const& rules) const {
    for (std::size_t group = 1; group < rules.size(); ++group) {
      if (rules[0].lr != 0 || rules[group].lr == 0) continue;
      refuse(
          "set_lr keeps each group's rate in proportion to the optimizer's, but that is 0 and "
          "group '",
          names_[group], "' has ", rules[group].lr);
    }
  }

 private:
  [[nodiscard]] std::size_t find(std::string_view name) const {
    return static_cast<std::size_t>(std::ranges::find(names_, name) - names_.begin());
  }

  static void check(std::string_view name, Rule const& rule) {
    try {
      validate(rule);
    } catch (std::invalid_argument const& error) {
      if (name.empty()) throw;
      throw std::invalid_argument(concat(error.what(), " (in group '", name, "')"));
    }
  }

  std::vector<std::string> names_;
  std::vector<Rule> rules_;
  std::vector<int> slots_;
  std::vector<TensorSettings> tensors_;
};

}  // namespace keel::detail
