#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/io/detail/deepspeed/keys.hpp>
#include <keel/io/detail/deepspeed/source.hpp>

// Accounts for every key in a file: it is read, listed or refused.
namespace keel::detail::deepspeed {

/// Letters inserted, dropped, changed or swapped with the next.
inline std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::size_t const width = b.size() + 1;
  std::vector<std::size_t> table((a.size() + 1) * width);
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      std::size_t* const cell = table.data() + i * width + j;
      *cell = i + j;
      if (i == 0 || j == 0) continue;
      *cell = least(least(*(cell - width), cell[-1]) + 1,
                    *(cell - width - 1) + (a[i - 1] == b[j - 1] ? 0 : 1));
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        *cell = least(*cell, *(cell - 2 * width - 2) + 1);
      }
    }
  }
  return table.back();
}

inline std::string path_of(std::string_view section, std::string_view name) {
  return concat(section, section.empty() ? "" : ".", one_line(name));
}

class Audit {
 public:
  Audit(Source& source, std::string_view optimizer) : source_(source) {
    for (KeyGroup const& group : known_keys) {
      auto& list = group.optimizer.empty() || group.optimizer == optimizer ? keys_ : others_keys_;
      for (std::string_view rest = group.names; !rest.empty();) {
        list.push_back({rest.substr(0, rest.find(' ')), &group});
        rest.remove_prefix(least(list.back().name.size() + 1, rest.size()));
      }
    }
    survey(source.root, "");
  }

  /// After all that has an effect has been read.
  void list_unread() const {
    for (Entry const& entry : entries_) {
      if (source_.was_read(*entry.node)) continue;
      source_.config.ignored.push_back(concat(entry.path, ": ", entry.reason));
    }
  }

 private:
  /// A file with more unknown keys than this is not one of slips, and guessing takes time.
  static constexpr int max_guesses = 100;

  struct Key {
    std::string_view name;
    KeyGroup const* group;
  };

  struct Entry {
    JsonNode const* node;
    std::string path;
    std::string_view reason;
  };

  void survey(JsonNode const& object, std::string const& path) {
    std::string_view const section = path == "bfloat16" ? "bf16" : std::string_view(path);
    for (JsonNode const& node : object.members) {
      std::string const at = path_of(path, node.key);
      auto const key = std::ranges::find_if(
          keys_, [&](Key const& k) { return k.name == node.key && k.group->section == section; });
      if (key != keys_.end()) {
        known(node, at, *key->group);
      } else if (node.key.find_first_of("_#/$") == 0 || node.key.starts_with("comment")) {
        entries_.push_back({&node, at, "it is a comment"});
      } else {
        entries_.push_back({&node, at, "keel knows no such key"});
        unknown(object, node, at, section);
      }
    }
  }

  void known(JsonNode const& node, std::string const& path, KeyGroup const& group) {
    bool const nests = group.use == Use::section || group.use == Use::shorthand;
    if (node.kind == JsonNode::Kind::null) {
      source_.config.ignored.push_back(path + ": it is null");
    } else if (nests && node.kind == JsonNode::Kind::object) {
      survey(node, path);
    } else if (group.use == Use::section || (nests && node.kind == JsonNode::Kind::list)) {
      refuse(path, " must be an object, but is ", node.shown());
    } else if (group.use == Use::warned) {
      if (group.in_force(node)) source_.warn(path, " asks for ", group.reason);
      entries_.push_back({&node, path, "keel does not read it"});
    } else if (group.use != Use::refused) {
      if (group.use == Use::read && node.kind == JsonNode::Kind::object) {
        refuse(path, " must be a value, but is an object");
      }
      entries_.push_back({&node, path, group.reason});
    } else if (group.in_force(node)) {
      refuse(path, node.members.empty() ? " = " + node.shown() : "", " asks for ", group.reason,
             ", which keel does not have; leaving it out would change the mathematics");
    } else {
      entries_.push_back({&node, path, "it asks for nothing"});
    }
  }

  /// Configs carry keys for other programs, so one is refused only if it looks meant for keel.
  void unknown(JsonNode const& object, JsonNode const& node, std::string const& path,
               std::string_view section) {
    std::string const name = lower_case(node.key);
    auto const is_path = [&](Key const& k) { return path == path_of(k.group->section, k.name); };
    if (auto const other = std::ranges::find(others_keys_, node.key, &Key::name);
        other != others_keys_.end() && other->group->section == section)
      refuse("unknown key '", path, "'; it needs optimizer.type ", other->group->optimizer);
    if (name.find('.') != std::string::npos && ++guesses_ <= max_guesses &&
        std::ranges::any_of(keys_, is_path))
      return source_.warn("the key '", path,
                          "' has no effect, here or in DeepSpeed; write it as nested objects");
    auto const [key, distance] = ++guesses_ <= max_guesses ? nearest(name, section) : Guess{};
    std::string message = concat("unknown key '", path, "'");
    bool slip = false;
    if (key != nullptr) {
      message += concat("; did you mean '", path_of(key->group->section, key->name), "'?");
      slip = key->group->section == section && key->group->use != Use::inert &&
             key->group->use != Use::warned && distance <= (name.size() < 8 ? 1U : 2U) &&
             object.member(key->name) == nullptr;
    }
    // DeepSpeed passes these on as arguments, and except for Muon fails on any that it does not
    // know.
    if (section.ends_with(".params")) refuse(message, key != nullptr ? "" : names_in(section));
    if (slip) refuse(message);
    if (key != nullptr) source_.warn(message);
  }

  [[nodiscard]] std::string names_in(std::string_view section) const {
    std::string list;
    for (Key const& key : keys_) {
      if (key.group->section != section || key.group->use != Use::read) continue;
      list += concat(list.empty() ? "; keel knows " : ", ", key.name);
    }
    return list;
  }

  using Guess = std::pair<Key const*, std::size_t>;

  /// A key of the same section that is spelt much alike, or else a looser match in any.
  [[nodiscard]] Guess nearest(std::string_view name, std::string_view section) const {
    Guess best{nullptr, name.size() / 3 + 1};
    Key const* loose = nullptr;
    for (Key const& key : keys_) {
      bool const part = name.size() >= 10 && key.name.find(name) != std::string_view::npos;
      if (loose == nullptr && (key.name == name || part)) loose = &key;
      if (key.group->section != section) continue;
      std::size_t const shorter = least(name.size(), key.name.size());
      if (name.size() + key.name.size() - 2 * shorter >= best.second) continue;
      std::size_t const distance = edit_distance(name, key.name);
      if (distance < best.second) best = {&key, distance};
    }
    return best.first != nullptr && (best.second <= 2 || loose == nullptr)
               ? best
               : Guess{loose, name.size()};
  }

  Source& source_;
  std::vector<Key> keys_;
  std::vector<Key> others_keys_;  ///< Those of other optimizers.
  std::vector<Entry> entries_;
  int guesses_ = 0;
};

}  // namespace keel::detail::deepspeed
