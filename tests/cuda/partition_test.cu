#include <algorithm>
#include <queue>
#include <random>

#include "support/backend.hpp"

namespace test {
namespace {

using keel::detail::chunk_size;
using keel::detail::Partition;
using keel::detail::tile_size;

constexpr int h100_sms = 132;
constexpr auto h100 = keel::detail::tuning_for(90).update;
constexpr int h100_warps = h100_sms * h100.warps_per_sm;

Partition on_h100(std::int64_t elements) {
  return Partition::of(keel::detail::ceil_div(elements, chunk_size), elements, h100_sms, h100);
}

}  // namespace

TEST_CASE("every tile of every chunk belongs to one warp") {
  std::mt19937 generator(1);
  for (int trial = 0; trial < 200; ++trial) {
    auto const draw = [&](unsigned most) { return static_cast<int>(1 + generator() % most); };
    int const chunks = draw(300);
    auto tuning = h100;
    tuning.most_tiles = 32 >> draw(5);
    tuning.tail_ratio = draw(12);
    auto const parts = Partition::of(chunks, chunks * draw(chunk_size), draw(4), tuning);
    std::vector<int> owners(static_cast<std::size_t>(chunks * chunk_size / tile_size));
    for (std::int64_t index = 0; index < parts.size; ++index) {
      Partition::Part const part = parts[index];
      for (int at = part.first; at < chunk_size; at += part.stride)
        ++owners.at(static_cast<std::size_t>((part.chunk * chunk_size + at) / tile_size));
    }
    REQUIRE(std::ranges::count(owners, 1) == std::ssize(owners));
  }
}

TEST_CASE("a million parameters fill an H100, and from eight million under a tenth of it idles") {
  CHECK(on_h100(1'000'000).size >= h100_warps);
  for (double size = 8e6; size < 3e8; size *= 1.07) {
    // Each part goes to the first warp that is free, and takes a time for each of its tiles.
    Partition const parts = on_h100(static_cast<std::int64_t>(size));
    std::priority_queue free_at(std::greater<>{}, std::vector<std::int64_t>(h100_warps));
    std::int64_t end = 0;
    for (std::int64_t index = 0; index < parts.size; ++index) {
      std::int64_t const done = free_at.top() + chunk_size / parts[index].stride;
      free_at.pop();
      free_at.push(done);
      end = std::max(end, done);
    }
    INFO(size);
    CHECK(static_cast<double>(end * h100_warps * tile_size) < 1.1 * size);
  }
}

}  // namespace test
