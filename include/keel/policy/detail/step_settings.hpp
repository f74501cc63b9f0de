#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>
#include <vector>

#include <keel/math/detail/step/state_format.hpp>
#include <keel/math/tensor_rule.hpp>
#include <keel/policy/fp8.hpp>
#include <keel/policy/options.hpp>
#include <keel/policy/rules.hpp>
#include <keel/policy/schedule.hpp>
#include <keel/policy/weight_average.hpp>

// The policies as data: all that code outside the kernels knows of them.
namespace keel::detail {

template <class T>
  requires std::is_trivially_copyable_v<T>
std::string object_bytes(T const& value) {
  return {reinterpret_cast<char const*>(&value), sizeof value};
}

template <class T>
  requires std::is_trivially_copyable_v<T>
T object_from(std::string const& bytes) {
  std::array<char, sizeof(T)> raw{};
  bytes.copy(raw.data(), raw.size());
  return detail::bit_cast<T>(raw);
}

/// A group's rule. The group of tensors that name none has the empty name.
struct GroupSettings {
  std::string name;
  int rule = 0;  ///< Its type's place in the `RuleList`.
  int slots = 0;
  unsigned second_moments = 0;  ///< A mask of those slots.
  double lr = 0;
  std::size_t coefficient_bytes = 0;
  std::string bytes;        ///< The rule itself.
  std::string kind;         ///< What its slots mean.
  std::string description;  ///< A line for each setting.
  char const* type_name = "";
  bool adapts = false;
  /// The floats that a transform needs for a shape, given `bytes`. Null if the rule has none.
  std::int64_t (*workspace)(std::string const&, Shape const&) = nullptr;

  [[nodiscard]] bool transforms() const { return workspace != nullptr; }

  /// A rule that has gained a `name()` still owns the slots that were saved without one.
  [[nodiscard]] bool is_kind(std::string_view saved) const {
    return saved == kind || saved == type_name;
  }

  /// Refuses a rule that its own `validate()` refuses.
  template <UpdateRule Rule>
  [[gnu::cold]] static GroupSettings of(std::string_view name, int index, Rule const& rule) {
    try {
      validate(rule);
    } catch (std::invalid_argument const& error) {
      if (name.empty()) throw;
      throw std::invalid_argument(concat(error.what(), " (in group '", name, "')"));
    }
    return {std::string(name),
            index,
            slots_used(rule),
            detail::second_moments<Rule>(),
            static_cast<double>(rule.lr),
            sizeof(typename Rule::Coefficients),
            object_bytes(rule),
            kind_name(rule),
            describe(rule),
            typeid(Rule).name(),
            Adapts<Rule>,
            Transforms<Rule> ? workspace_of<Rule> : nullptr};
  }

 private:
  template <UpdateRule Rule>
  static std::int64_t workspace_of([[maybe_unused]] std::string const& bytes,
                                   [[maybe_unused]] Shape const& shape) {
    if constexpr (Transforms<Rule> && requires(Rule const own) { own.workspace(shape); }) {
      return static_cast<std::int64_t>(object_from<Rule>(bytes).workspace(shape));
    } else {
      return 0;
    }
  }
};

/// A run of one tensor's elements whose state a rank holds.
struct HeldPiece {
  int rank;
  std::size_t tensor;
  std::int64_t offset;
  std::int64_t count;
};

/// The ranks that take a step of one model together, as the tensor pass must know them.
struct Peers {
  int rank = 0;
  int world = 1;
  bool sharded = false;  ///< Otherwise each holds all of the state.
  /// If it is sharded and a rule has a transform: all ranks' pieces, each tensor's in order.
  std::vector<HeldPiece> pieces = {};
};

struct StepSettings {
  std::vector<GroupSettings> groups;  ///< The one with the empty name is first.
  int rule_types = 1;
  StateFormat format;
  bool borrows_state = false;   ///< Segments come with their masters and slots.
  bool borrows_copies = false;  ///< They come with their fp8 copies.
  std::optional<Fp8> fp8;
  std::optional<WeightAverage> average;
  Peers peers;
  Options options;
  ScheduleUnit schedule_unit = ScheduleUnit::updates;
  bool can_start_decay = false;
  std::string first_progress;  ///< The bytes of the `PolicyProgress` with which a run starts.
  std::string description;     ///< Of all but the rules, a line for each setting.

  [[nodiscard]] bool has_transform() const {
    return std::ranges::any_of(groups, &GroupSettings::transforms);
  }
};

}  // namespace keel::detail
