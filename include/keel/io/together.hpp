#pragma once

#include <algorithm>
#include <concepts>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include <keel/core/communicator.hpp>
#include <keel/train/run_ref.hpp>

namespace keel {

/// A checkpoint's files are not what was saved. Nothing has been loaded from it.
class DamagedCheckpoint : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Work on files, which may fail on one rank alone.
namespace detail::disk {

/// An error's words, to go inside another's.
inline std::string reason(std::exception const& error) {
  constexpr std::string_view prefix = "keel: ";
  std::string_view const text = error.what();
  return std::string(text.substr(text.starts_with(prefix) ? prefix.size() : 0));
}

/// What an action returned or threw, behind a letter that says which.
inline std::string outcome_of(std::function<std::string()> const& action) {
  try {
    return "=" + action();
  } catch (CommError const&) {
    throw;  // There is no way left to tell the others.
  } catch (DamagedCheckpoint const& error) {
    return "d" + reason(error);
  } catch (std::invalid_argument const& error) {
    return "i" + reason(error);
  } catch (std::filesystem::filesystem_error const& error) {
    return concat("s", error.code().value(), " cannot use '", error.path1().string(), "'");
  } catch (std::system_error const& error) {
    // The other side's exception adds the code's own words again.
    std::string const text = reason(error);
    return concat("s", error.code().value(), " ",
                  text.substr(0, text.rfind(": " + error.code().message())));
  } catch (std::exception const& error) {
    return "r" + reason(error);
  } catch (...) {
    return concat("r", "an exception of an unknown type");
  }
}

inline bool has_returned(std::string const& outcome) { return outcome[0] == '='; }

/// The results among every rank's outcome. If any failed, it throws the lowest such rank's error.
inline std::vector<std::string> results_of(std::vector<std::string> all) {
  auto const failed = std::ranges::find_if_not(all, has_returned);
  if (failed == all.end()) {
    for (std::string& text : all) text.erase(0, 1);
    return all;
  }
  bool const everywhere = std::ranges::count(all, *failed) == std::ssize(all);
  std::string const start =
      everywhere ? "keel: " : concat("keel: rank ", failed - all.begin(), ": ");
  std::string const text = failed->substr(1);
  switch (failed->front()) {
    case 'd':
      throw DamagedCheckpoint(start + text);
    case 'i':
      throw std::invalid_argument(start + text);
    case 's':
      throw std::system_error(std::stoi(text), std::generic_category(),
                              start + text.substr(text.find(' ') + 1));
    default:
      throw std::runtime_error(start + text);
  }
}

/// Collective. What `action` returned on each rank. If it threw on any, all throw the same error,
/// so that they go on alike and none is left waiting.
inline std::vector<std::string> gather(RunState& state,
                                       std::function<std::string()> const& action) {
  return results_of(state.all_gather(outcome_of(action)));
}

/// Collective. The same for an action with no result.
inline void together(RunState& state, std::function<void()> const& action) {
  gather(state, [&] { return action(), std::string(); });
}

/// Collective. Runs `action` on rank 0, and gives all ranks its result.
inline std::string from_first_rank(RunState& state, std::function<std::string()> const& action) {
  return gather(state, [&] { return state.rank() == 0 ? action() : std::string(); }).front();
}

/// Collective. For the part of a load that comes after every check, and changes the run.
inline void overwrite_together(RunState& state, std::function<void()> const& action) {
  together(state, [&] {
    try {
      action();
    } catch (CommError const&) {
      throw;
    } catch (std::exception const& error) {
      throw std::runtime_error(
          "keel: the run is partly overwritten, so load again before the next "
          "step: " +
          reason(error));
    }
  });
}

}  // namespace detail::disk
}  // namespace keel
