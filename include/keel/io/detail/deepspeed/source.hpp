#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include <keel/io/deepspeed_config.hpp>
#include <keel/io/detail/file/json_node.hpp>

namespace keel::detail::deepspeed {

using Origin = DeepSpeedSetting::Origin;

/// Up to here a double holds every whole number.
inline constexpr std::int64_t max_whole = std::int64_t{1} << 53;

template <class T>
concept Scalar = std::same_as<T, bool> || std::same_as<T, std::int64_t> || std::same_as<T, double>;

template <Scalar T>
using Field = std::optional<T> DeepSpeedValues::*;

template <Scalar T>
struct Found {
  T value;
  Origin origin;
};

template <Scalar T>
std::string to_json(T value) {
  if constexpr (std::same_as<T, bool>) {
    return value ? "true" : "false";
  } else {
    return concat(value);
  }
}

template <Scalar T>
T convert(std::string_view key, JsonNode const& node) {
  if constexpr (std::same_as<T, bool>) {
    if (auto const flag = node.flag()) return *flag;
    refuse(key, " must be true or false, but is ", node.shown());
  } else {
    auto const number = node.number();
    if (!number) refuse(key, " must be a finite number, but is ", node.shown());
    if constexpr (std::same_as<T, std::int64_t>) {
      if (greatest(*number, -*number) > 0x1p53) refuse(key, " is out of range: ", node.shown());
      if (static_cast<double>(static_cast<T>(*number)) != *number) {
        refuse(key, " must be a whole number, but is ", node.shown());
      }
    }
    return static_cast<T>(*number);
  }
}

inline void check_range(std::string_view key, std::int64_t value, std::int64_t lowest,
                        std::int64_t highest) {
  check_at_least(key, value, lowest);
  if (value > highest) refuse(key, " must be at most ", highest, ", but is ", value);
}

/// Finds each setting among the overrides, the file and the defaults, and keeps the account of
/// where it came from and of what has been read. Keys are paths, such as "fp16.enabled".
class Source {
 public:
  JsonNode const& root;
  DeepSpeedOptions const& options;
  AnyDeepSpeedConfig& config;

  Source(JsonNode const& file, DeepSpeedOptions const& given, AnyDeepSpeedConfig& result)
      : root(file), options(given), config(result) {}

  // Looking, which does not count as reading.

  /// A null is absent, and all within an "auto" is "auto".
  [[nodiscard]] JsonNode const* peek(std::string_view key) const {
    JsonNode const* node = &root;
    while (node != nullptr && !key.empty() && node->word() != "auto") {
      if (key[0] == '.') key.remove_prefix(1);
      std::string_view const name = key.substr(0, key.find_first_of(".[", 1));
      node = node->member(name);
      key.remove_prefix(name.size());
    }
    return node != nullptr && node->kind != JsonNode::Kind::null ? node : nullptr;
  }

  [[nodiscard]] bool has(std::string_view key) const { return peek(key) != nullptr; }
  [[nodiscard]] bool is_auto(std::string_view key) const {
    return has(key) && peek(key)->word() == "auto";
  }
  [[nodiscard]] bool was_read(JsonNode const& node) const { return read_.contains(&node); }

  /// The first of a setting's names that holds a scalar, or else the first.
  [[nodiscard]] std::string_view name_in_use(std::initializer_list<std::string_view> names) const {
    for (std::string_view const name : names) {
      if (has(name) && peek(name)->kind != JsonNode::Kind::object) return name;
    }
    return *names.begin();
  }

  // Reading.

  JsonNode const* read(std::string_view key) { return *read_.insert(peek(key)).first; }

  /// The file's own value, unless it is absent or "auto".
  template <Scalar T>
  std::optional<T> written(std::string_view key) {
    JsonNode const* const node = read(key);
    if (node == nullptr || is_auto(key)) return std::nullopt;
    return convert<T>(key, *node);
  }

  /// One of `names`, in any case. Empty if the file has none.
  std::string_view choice(std::string_view key, std::initializer_list<std::string_view> names) {
    JsonNode const* const node = read(key);
    if (node == nullptr) return {};
    std::string list;
    for (std::string_view const name : names) {
      if (node->word() == lower_case(name)) return name;
      list += concat(list.empty() ? "" : ", ", name);
    }
    refuse(key, " is ", node->shown(), ", which keel does not have; it has ", list);
  }

  /// An "auto" that no program can fill, having no `field`, is `implied`, as in DeepSpeed.
  template <Scalar T>
  Found<T> find(std::string_view key, T implied, Field<T> field = nullptr) {
    std::optional<T> const own = written<T>(key);
    if (auto const forced = field ? options.overrides.*field : std::nullopt) {
      if (own && own != forced) overridden(key, to_json(*own), to_json(*forced));
      return {*forced, Origin::program};
    }
    if (own) return {*own, Origin::file};
    if (field == nullptr || !is_auto(key)) return {implied, Origin::implied};
    auto const usual = options.defaults.*field;
    return {usual.value_or(implied), usual ? Origin::program : Origin::unresolved};
  }

  // Reading and recording.

  bool flag(std::string_view key, bool implied) { return record(key, find(key, implied)); }

  std::int64_t whole(std::string_view key, std::int64_t implied, std::int64_t lowest,
                     std::int64_t highest = max_whole, Field<std::int64_t> field = nullptr) {
    Found const found = find(key, implied, field);
    check_range(key, found.value, lowest, highest);
    return record(key, found);
  }

  /// For a setting that DeepSpeed takes whatever its value. One out of range becomes the nearest.
  std::int64_t whole_within(std::string_view key, std::int64_t implied, std::int64_t lowest,
                            std::int64_t highest = max_whole) {
    Found found = find(key, implied);
    if (std::int64_t const held = least(greatest(found.value, lowest), highest);
        held != found.value) {
      warn(key, " is ", found.value, ", which keel takes as ", held);
      found = {held, Origin::implied};
    }
    return record(key, found);
  }

  double real(std::string_view key, double implied, void (*check)(std::string_view, double),
              Field<double> field = nullptr) {
    Found const found = find(key, implied, field);
    check(key, found.value);
    return record(key, found);
  }

  template <Scalar T>
  T record(std::string_view key, Found<T> found) {
    add(key, to_json(found.value), found.origin);
    return found.value;
  }

  void record_word(std::string_view key, std::string_view word, Origin origin) {
    add(key, concat("\"", word, "\""), origin);
  }

  void overridden(std::string_view key, std::string_view own, std::string_view forced) {
    config.ignored.push_back(concat(key, ": the file's ", own, " is overridden by ", forced));
  }

  template <Printable... Parts>
  void warn(Parts const&... parts) {
    config.warnings.push_back(concat(parts...));
  }

 private:
  void add(std::string_view key, std::string const& value, Origin origin) {
    config.settings.push_back(
        {std::string(key), origin == Origin::unresolved ? "null" : value, origin});
  }

  std::set<JsonNode const*> read_;
};

}  // namespace keel::detail::deepspeed
