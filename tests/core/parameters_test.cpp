#include <array>
#include <cstddef>
#include <cstdint>

#include <keel/core/parameters.hpp>

#include "support/catch.hpp"

namespace test {

TEST_CASE("parameters take counts and shapes of any integer type") {
  std::array<keel::half, 32> weights{};
  std::array<float, 32> grads{};
  std::size_t const rows = 2;
  keel::Parameters<keel::half> params;
  params.add("matrix", weights.data(), grads.data(), {rows, 3});
  params.add("vector", &weights[6], &grads[6], rows, {.decay = false});
  params.add("listed", &weights[8], &grads[8], std::vector<std::int64_t>{2, 2, 2});
  params.add("scalar", &weights[16], nullptr, {});
  params.add("empty", &weights[3], &grads[3], {4, 0});
  CHECK(params.size() == 5);
  CHECK(params.elements() == 17);
}

TEST_CASE("a refused tensor is named and leaves the list as it was") {
  std::array<float, 32> memory{};
  float* const w = memory.data();
  float* const g = w + 8;
  float* const spare = w + 16;
  float* const none = nullptr;
  keel::Parameters<float> params;
  params.add("a", w, g, 8);

  check_refused([&] { params.add("a", spare, spare + 4, 4); }, {"'a'", "twice"});
  check_refused([&] { params.add("", spare, spare + 4, 4); }, {"empty name"});
  check_refused([&] { params.add("b", w + 7, spare, 1); }, {"'b'", "overlaps", "'a'"});
  check_refused([&] { params.add("b", w, g, 4); }, {"'b'", "overlaps", "'a'"});
  check_refused([&] { params.add("b", spare, g + 7, 1); }, {"gradient of 'b'", "gradient of 'a'"});
  check_refused([&] { params.add("b", spare, spare + 3, 4); }, {"gradient of 'b'", "overlaps"});
  check_refused([&] { params.add("b", w, spare, 8); }, {"'b'", "'a'", "not its gradient"});
  check_refused([&] { params.add("b", w, g, 8, {.decay = false}); }, {"'b'", "tied to 'a'"});
  check_refused([&] { params.add("b", none, spare, 4); }, {"'b'", "null"});
  check_refused([&] { params.add("b", spare, nullptr, {2, -2}); }, {"'b'", "{2, -2}"});
  check_refused([&] { params.add("b", spare, nullptr, {1LL << 40, 1LL << 40}); }, {"'b'", "2^43"});
  auto* const crooked = reinterpret_cast<float*>(reinterpret_cast<char*>(spare) + 1);
  check_refused([&] { params.add("b", crooked, nullptr, 1); }, {"'b'", "not aligned"});

  params.add("b", spare, spare + 8, 8);
  CHECK(params.elements() == 16);
}

}  // namespace test
