#include <random>

#include <keel/train/detail/sharding/layout.hpp>

#include "support/catch.hpp"

namespace test {

TEST_CASE("every chunk of any model has one owner and a place of its own") {
  using namespace keel::detail;
  std::mt19937 generator(1);
  for (int trial = 0; trial < 300; ++trial) {
    keel::Parameters<keel::half> params;
    for (std::size_t i = 0, count = 1 + generator() % 12; i < count; ++i) {
      auto const limit = std::vector<unsigned>{
          3, 200, 4100, 70000}[generator() % (1 + static_cast<unsigned>(trial) % 4)];
      params.declare(std::to_string(i), generator() % limit,
                     {.unit = std::to_string(generator() % 2)});
    }
    int const world = 1 + static_cast<int>(generator() % 9);
    auto const bucket_elements = static_cast<std::int64_t>(1 + generator() % 200000);
    ShardLayout const layout(tensors_of(params), world, bucket_elements);
    INFO("trial " << trial);

    std::vector<std::int64_t> covered(params.size());
    std::vector<std::int64_t> strip_ends(layout.strips().size());
    bool sound = true;
    for (Bucket const& bucket : layout.buckets()) {
      sound = sound && bucket.shard_size * world <= std::max(bucket_elements, chunk_size * world);
      for (int rank = 0; rank < world; ++rank) {
        for (Piece const& piece : ShardLayout::owned(bucket, rank)) {
          std::int64_t const position = bucket.start + piece.place;
          sound = sound && piece.offset == covered[piece.tensor] &&
                  piece.offset % chunk_size == 0 &&
                  position == layout.placement(piece.tensor).position + piece.offset &&
                  position % 64 == 0 && position >= strip_ends[bucket.strip];
          covered[piece.tensor] += piece.count;
          strip_ends[bucket.strip] = position + piece.count;
        }
      }
    }
    REQUIRE(sound);
    for (std::size_t i = 0; i < covered.size(); ++i)
      REQUIRE(covered[i] == tensors_of(params).all()[i].count);
  }
}

}  // namespace test
