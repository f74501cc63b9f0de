#include <cmath>
#include <limits>

#include "support/casts.hpp"
#include "support/reference.hpp"

namespace test {
namespace {

template <class T>
float value_of_code(unsigned code) {
  return static_cast<float>(T::from_bits(static_cast<std::uint8_t>(code)));
}

/// By search among the format's values, with ties to the even code.
template <class T>
unsigned nearest_by_search(float x) {
  unsigned code = 0;
  for (unsigned high = std::numeric_limits<T>::max().bits; code < high;) {
    unsigned const tried = (code + high) / 2;
    float const middle = (value_of_code<T>(tried) + value_of_code<T>(tried + 1)) / 2;
    bool const enough = std::abs(x) < middle || (std::abs(x) == middle && tried % 2 == 0);
    enough ? high = tried : code = tried + 1;
  }
  return code | (std::signbit(x) ? 1U << T::format::sign_place : 0U);
}

template <class T>
void check_against_reference(std::string const& format, Reference const& file) {
  std::size_t checked = 0;
  for (Reference const& entry : file["decode"].items()) {
    if (entry["format"].text() != format) continue;
    std::vector<float> ours;
    std::vector<float> theirs;
    for (double const value : entry["values"].numbers()) {
      ours.push_back(value_of_code<T>(static_cast<unsigned>(ours.size())));
      theirs.push_back(static_cast<float>(value));
    }
    CHECK(same_values(ours, theirs));
    checked += ours.size();
  }
  for (Reference const& entry : file["encode"].items()) {
    if (entry["format"].text() != format) continue;
    INFO(format << ", " << entry["name"].text());
    auto const check = [&](std::string const& key, T (*convert)(float)) {
      std::vector<float> ours;
      std::vector<float> theirs;
      for (double const bits : entry["x_bits"].numbers())
        ours.push_back(
            static_cast<float>(convert(std::bit_cast<float>(static_cast<std::uint32_t>(bits)))));
      for (double const code : entry[key].numbers())
        theirs.push_back(value_of_code<T>(static_cast<unsigned>(code)));
      CHECK(same_values(ours, theirs));
      checked += ours.size();
    };
    if constexpr (std::same_as<T, e8m0>) {
      check("up_non_saturating", e8m0::round_up);
      check("down_non_saturating", e8m0::round_down);
    } else {
      check("saturating", T::saturating);
      check(keel::Fp8Type<T> ? "non_saturating" : "saturating", [](float x) { return T(x); });
    }
  }
  CHECK(checked > 800);
}

}  // namespace

TEMPLATE_TEST_CASE("small floats round every 16-bit value to the nearest code", "", e4m3, e5m2,
                   e2m1) {
  using Limits = std::numeric_limits<TestType>;
  unsigned const top = Limits::max().bits;
  float const largest = value_of_code<TestType>(top);
  float const edge = largest + (largest - value_of_code<TestType>(top - 1)) / 2;
  int wrong = 0;
  for (unsigned bits = 0; bits < 65536; ++bits) {
    auto const code = static_cast<std::uint16_t>(bits);
    for (float const x : {float{half::from_bits(code)}, float{bfloat16::from_bits(code)}}) {
      auto const plain = static_cast<float>(TestType(x));
      if (is_nan(x)) {
        wrong +=
            Limits::has_quiet_NaN && !(is_nan(plain) && is_nan(float(TestType::saturating(x))));
        continue;
      }
      wrong += TestType::saturating(x).bits != nearest_by_search<TestType>(x);
      bool const past = std::abs(x) > edge || (std::abs(x) == edge && top % 2 == 1);
      if (past && Limits::has_quiet_NaN) {
        wrong += Limits::has_infinity ? plain != std::copysign(infinity(), x) : !is_nan(plain);
      } else {
        wrong += TestType(x).bits != TestType::saturating(x).bits;
      }
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("e8m0 brackets every positive 16-bit value, and keeps every code") {
  int wrong = 0;
  for (std::uint16_t bits = 1; bits < 0x7f80; ++bits) {
    for (float const x : {float{half::from_bits(bits)}, float{bfloat16::from_bits(bits)}}) {
      if (!std::isfinite(x) || x < 0x1p-127F) continue;
      auto const down = static_cast<float>(e8m0::round_down(x));
      auto const up = static_cast<float>(e8m0::round_up(-x));
      wrong += !(down <= x && x / 2 < down);
      wrong += x > 0x1p127F ? !is_nan(up) : up != (down == x ? x : 2 * down);
    }
  }
  for (unsigned code = 0; code < 256; ++code) {
    float const value = value_of_code<e8m0>(code);
    wrong += e8m0::round_up(value).bits != code || e8m0::round_down(value).bits != code;
  }
  CHECK(wrong == 0);
}

TEST_CASE("small floats know their limits") {
  auto const limits = []<class T>(T) {
    using L = std::numeric_limits<T>;
    return std::vector{float(L::lowest()),     float(L::max()),       float(L::min()),
                       float(L::denorm_min()), float(L::epsilon()),   float(L::digits),
                       float(L::min_exponent), float(L::max_exponent)};
  };
  CHECK(limits(e4m3{}) == std::vector<float>{-448, 448, 0x1p-6, 0x1p-9, 0.125, 4, -5, 9});
  CHECK(limits(e5m2{}) == std::vector<float>{-57344, 57344, 0x1p-14, 0x1p-16, 0.25, 3, -13, 16});
  CHECK(limits(e2m1{}) == std::vector<float>{-6, 6, 1, 0.5, 0.5, 2, 1, 3});
  CHECK(limits(e8m0{}) ==
        std::vector<float>{0x1p-127, 0x1p127, 0x1p-127, 0x1p-127, 1, 1, -126, 128});
  CHECK(float(std::numeric_limits<e5m2>::infinity()) == infinity());
  CHECK(is_nan(float(std::numeric_limits<e4m3>::quiet_NaN())));
  static_assert(!std::numeric_limits<e4m3>::has_infinity &&
                !std::numeric_limits<e2m1>::has_quiet_NaN);
  static_assert(!keel::Element<e4m3> && !keel::Element<__nv_fp8_e4m3> && !keel::Fp8Type<e8m0>);
  static_assert(keel::Fp8Type<__nv_fp8_e5m2> && !keel::Fp8Type<std::uint8_t>);

  auto const pair = keel::e2m1x2::of(e2m1(1.5F), e2m1(-6.0F));
  CHECK((pair.bits == 0xf3 && float(pair.first()) == 1.5F && float(pair.second()) == -6));
}

TEST_CASE("small floats convert as CUDA and PyTorch do", "[reference]") {
  Reference const file = Reference::load("small_floats.json");
  check_against_reference<e4m3>("e4m3", file);
  check_against_reference<e5m2>("e5m2", file);
  check_against_reference<e2m1>("e2m1", file);
  check_against_reference<e8m0>("e8m0", file);
}

}  // namespace test
