#define CATCH_CONFIG_RUNNER
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "support/catch.hpp"

namespace test {

void skip(std::string_view reason) {
  std::cout << "skipped: " << reason << '\n' << std::flush;
  std::_Exit(4);  // What Catch2 v3 means by skipped.
}

namespace {

int times_alone(std::string const& text, std::string_view number) {
  auto const joins = [&](std::size_t at) {
    return at < text.size() && (std::isalnum(static_cast<unsigned char>(text[at])) != 0 ||
                                text[at] == '.' || text[at] == '-' || text[at] == '^');
  };
  int times = 0;
  for (auto at = text.find(number); at != std::string::npos; at = text.find(number, at + 1))
    times += joins(at - 1) || joins(at + number.size()) ? 0 : 1;
  return times;
}

}  // namespace

void check_mentions(std::string const& text, std::initializer_list<std::string_view> parts) {
  for (std::string_view const part : parts) {
    INFO('"' << text << "\" should contain \"" << part << '"');
    // A bare number is too easily found inside another, or in the rule that the value breaks.
    bool const number = part.find_first_not_of("-.0123456789") == std::string_view::npos;
    CHECK((number ? times_alone(text, part) == 1 : text.find(part) != std::string::npos));
  }
}

void check_near(double actual, double expected, double relative, double absolute) {
  INFO(actual << " should be near " << expected);
  REQUIRE(std::abs(actual - expected) <= relative * std::abs(expected) + absolute);
}

}  // namespace test

// Catch2 v2 returns the number of failures, which could be mistaken for a skip.
int main(int argc, char** argv) { return Catch::Session().run(argc, argv) == 0 ? 0 : 1; }
