#pragma once

#include <concepts>
#include <exception>
#include <iostream>

namespace cases {

/// Runs both halves of a case, each of which says whether it went as the case claims, and returns
/// the exit status.
template <std::predicate Usual, std::predicate Keel>
int judge(Usual fails_as_usual, Keel holds_with_keel) try {
  std::cout << "== The usual behaviour\n";
  bool const failed = fails_as_usual();
  std::cout << "\n== With keel\n";
  bool const held = holds_with_keel();
  std::cout << "\nThe usual behaviour " << (failed ? "failed" : "did NOT fail") << ", and keel's "
            << (held ? "held" : "did NOT hold") << ".\n";
  return failed && held ? 0 : 1;
} catch (std::exception const& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

}  // namespace cases
