#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <keel/policy/detail/describe.hpp>

// Saved settings beside the program's, as notes for the user.
namespace keel::detail {

inline std::vector<std::string> lines_of(std::string_view text) {
  std::vector<std::string> lines;
  for_each_line(text, [&](std::string_view line) { lines.emplace_back(line); });
  return lines;
}

inline void note_list(char const* start, std::span<std::string_view const> lines,
                      std::vector<std::string>& notes) {
  constexpr std::size_t shown = 32;
  if (lines.empty()) return;
  std::string& note = notes.emplace_back(start);
  for (std::size_t i = 0; i < least(lines.size(), shown); ++i)
    note += concat(i > 0 ? "; " : "", lines[i]);
  if (lines.size() > shown) note += concat("; and ", lines.size() - shown, " more");
}

/// The lines of `all` that `others` lacks, in order.
inline std::vector<std::string_view> lines_not_in(std::span<std::string const> all,
                                                  std::span<std::string const> others) {
  std::map<std::string_view, int> counts;
  for (std::string const& line : others) ++counts[line];
  std::vector<std::string_view> rest;
  for (std::string const& line : all)
    if (counts[line]-- <= 0) rest.emplace_back(line);
  return rest;
}

/// Pairs lines of the form "name = value" by their names.
inline void note_settings(std::span<std::string const> was, std::span<std::string const> now,
                          std::vector<std::string>& notes) {
  constexpr std::string_view equals = " = ";
  auto const name_of = [&](std::string_view line) { return line.substr(0, line.find(equals)); };
  auto const value_of = [&](std::string_view line) {
    return line.substr(name_of(line).size() + equals.size());
  };

  std::vector<std::string_view> dropped = lines_not_in(was, now);
  std::map<std::string_view, std::deque<std::string_view*>> by_name;
  for (std::string_view& line : dropped)
    if (name_of(line) != line) by_name[name_of(line)].push_back(&line);
  std::vector<std::string_view> added;
  for (std::string_view const line : lines_not_in(now, was)) {
    auto const old = by_name.find(name_of(line));
    if (name_of(line) == line || old == by_name.end() || old->second.empty()) {
      added.push_back(line);
      continue;
    }
    notes.push_back(concat(name_of(line), " was ", value_of(*old->second.front()), " and is now ",
                           value_of(line),
                           is_digest(line) ? "; give that policy a describe() to see which" : ""));
    *old->second.front() = {};
    old->second.pop_front();
  }
  std::erase(dropped, std::string_view{});
  note_list("no longer set: ", dropped, notes);
  note_list("newly set: ", added, notes);

  std::vector<std::string_view> unknown;
  for (std::string const& line : now)
    if (is_digest(line) && line.ends_with(no_digest)) unknown.push_back(name_of(line));
  note_list("with no describe(), a change would go unseen in ", unknown, notes);
}

}  // namespace keel::detail
