#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include <keel/io/deepspeed.hpp>

#include "support/catch.hpp"
#include "support/reference.hpp"

namespace test {

using keel::detail::concat;

inline std::string optimizer_key(std::string_view type, std::string_view params = {}) {
  return concat(R"("optimizer": {"type": ")", type, R"(", "params": {)", params, "}}");
}

/// A config of `members` and a batch size.
inline keel::DeepSpeedConfig with(std::string const& members,
                                  keel::DeepSpeedOptions const& options = {}) {
  return keel::parse_deepspeed(R"({"train_batch_size": 8, )" + members + "}", options);
}

/// The same, where LAMB and Muon are welcome.
inline keel::AnyDeepSpeedConfig with_any(std::string const& members,
                                         keel::DeepSpeedOptions const& options = {}) {
  return keel::parse_any_deepspeed(R"({"train_batch_size": 8, )" + members + "}", options);
}

inline void check_bad(std::string const& members, std::initializer_list<std::string_view> parts) {
  INFO(members);
  check_refused([&] { return with(members); }, parts);
}

inline void check_unreadable(std::string const& text,
                             std::initializer_list<std::string_view> parts) {
  INFO(text.substr(0, 200));
  check_refused([&] { return keel::parse_deepspeed(text); }, parts);
}

inline std::string one_text(std::vector<std::string> const& lines) {
  std::string text;
  for (std::string const& line : lines) text += line + '\n';
  return text;
}

/// Every policy's settings, as text.
inline std::string policies(keel::DeepSpeedConfig const& config) {
  using keel::detail::describe;
  return concat(keel::name_of(config.precision), "\n",
                std::visit([](auto const& rule) { return describe(rule); }, config.rule),
                config.scale.describe(), config.clip.describe(), config.schedule.describe(),
                describe(config.sharding), describe(config.batch));
}

/// Those of `keys` that a reference object has, as the members of a JSON object.
inline std::string members_of(Reference const& object, std::initializer_list<char const*> keys) {
  std::string text;
  for (std::string const key : keys) {
    try {
      Reference const value = object[key];
      text += key == "warmup_type" ? concat('"' + key, "\": \"", value.text(), "\",")
                                   : concat('"' + key, "\": ", value.number(), ",");
    } catch (std::exception const&) {
      continue;
    }
  }
  return text;
}

}  // namespace test
