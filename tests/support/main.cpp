#define CATCH_CONFIG_RUNNER
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "support/catch.hpp"

namespace test {

void skip(std::string_view reason) {
  std::cout << "skipped: " << reason << '\n' << std::flush;
  std::_Exit(4);  // What Catch2 v3 means by skipped.
}

void check_mentions(std::string const& text, std::initializer_list<std::string_view> parts) {
  for (std::string_view const part : parts) {
    INFO('"' << text << "\" should contain \"" << part << '"');
    CHECK(text.find(part) != std::string::npos);
  }
}

void check_near(double actual, double expected, double relative, double absolute) {
  INFO(actual << " should be near " << expected);
  REQUIRE(std::abs(actual - expected) <= relative * std::abs(expected) + absolute);
}

}  // namespace test

// Catch2 v2 returns the number of failures, which could be mistaken for a skip.
int main(int argc, char** argv) { return Catch::Session().run(argc, argv) == 0 ? 0 : 1; }
