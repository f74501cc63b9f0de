#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include <keel/policy/any.hpp>

#include "support/catch.hpp"

namespace test {

using Samples = std::vector<std::int64_t>;

/// The samples of some updates, in the order of their micro-batches. Advances `position`.
Samples taken(keel::AnyBatchSize const& policy, std::int64_t& position, int world, int updates) {
  Samples samples;
  for (int update = 0; update < updates; ++update) {
    keel::Window const window = keel::plan_window(policy, position, world);
    for (std::int64_t j = 0; j < window.micro_batches; ++j) {
      auto const share =
          keel::plan_window(policy, position, world, static_cast<int>(j % world)).share;
      keel::MicroBatch const batch = share.at(static_cast<std::size_t>(j / world));
      for (std::int64_t i = 0; i < batch.count; ++i) samples.push_back(batch.sample(i));
    }
    position = window.end();
  }
  return samples;
}

Samples first_numbers(std::size_t count) {
  Samples numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

TEST_CASE("a locked batch is the same size on any cluster") {
  constexpr keel::LockedGlobalBatch policy{.samples = 512, .micro = 1};
  auto const ranks_by_share = [&](int world) {
    std::map<std::int64_t, int> ranks;
    for (int rank = 0; rank < world; ++rank)
      ++ranks[keel::plan_window(policy, 0, world, rank).share_samples()];
    return ranks;
  };
  using Tallies = std::map<std::int64_t, int>;
  CHECK((ranks_by_share(64) == Tallies{{8, 64}}));
  CHECK((ranks_by_share(96) == Tallies{{6, 32}, {5, 64}}));
  CHECK((ranks_by_share(128) == Tallies{{4, 128}}));
  CHECK((ranks_by_share(1024) == Tallies{{1, 512}, {0, 512}}));
  CHECK(idle_warning(keel::plan_window(policy, 0, 64), 64).empty());
  check_mentions(idle_warning(keel::plan_window(policy, 0, 1024), 1024),
                 {"512 of 1024 ranks are idle", "1, 2, 4, 8, 16, 32, 64, 128, 256, 512"});
  CHECK(keel::plan_window(keel::FixedAccumulation{.steps = 8}, 0, 128).samples == 1024);
}

TEST_CASE("plans are constant expressions") {
  STATIC_REQUIRE(keel::plan_window(keel::LockedGlobalBatch{.samples = 37, .micro = 2}, 0, 4, 2)
                     .share_samples() == 9);
  STATIC_REQUIRE(keel::Dataset{.size = 1, .shuffle = true}.sample(5) == 0);
}

TEST_CASE("a change of world size loses no sample") {
  keel::LockedGlobalBatch const policy{.samples = 12, .micro = 5};
  std::int64_t position = 0;
  Samples samples = taken(policy, position, 3, 3);
  std::ranges::copy(taken(policy, position, 2, 2), std::back_inserter(samples));
  CHECK(samples == first_numbers(60));
}

TEST_CASE("each epoch takes every sample once in its own order on any world size") {
  for (std::int64_t const size : {1, 2, 17, 64, 257}) {
    keel::LockedGlobalBatch const policy{
        10, 3, {.size = size, .epochs = 2, .shuffle = true, .seed = 5}};
    auto const updates = static_cast<int>((size + 9) / 10);
    std::int64_t position = 0;
    std::int64_t other = 0;
    Samples const first = taken(policy, position, 1, updates);
    Samples const second = taken(policy, position, 4, updates + 1);
    CHECK(first == taken(policy, other, 3, updates));
    CHECK(position == 2 * size);
    for (Samples const& epoch : {first, second}) {
      CHECK(std::ranges::is_permutation(epoch, first_numbers(static_cast<std::size_t>(size))));
    }
    if (size > 2) CHECK(first != second);
  }
}

TEST_CASE("a shuffle sends a sample anywhere about equally often") {
  std::vector<int> hits(10);
  for (std::uint64_t seed = 0; seed < 5000; ++seed) {
    ++hits[static_cast<std::size_t>(
        keel::Dataset{.size = 10, .shuffle = true, .seed = seed}.sample(3))];
  }
  for (int const count : hits) check_near(count, 500, 0, 85);  // Four standard deviations.
}

TEST_CASE("a ramp grows by its increment and then holds") {
  keel::RampUp const policy{.start = 4, .samples = 10, .increment = 2, .ramp_samples = 24};
  Samples sizes;
  for (std::int64_t position = 0; position < 40; position += sizes.back()) {
    sizes.push_back(keel::plan_window(policy, position, 3).samples);
  }
  CHECK(sizes == Samples{4, 4, 6, 6, 8, 10, 10});
}

TEST_CASE("a token budget caps updates and micro-batches") {
  std::vector<std::int32_t> const lengths{3, 1, 4, 1, 5, 8, 2, 6};
  keel::TokenBudget policy{
      .tokens = 15, .micro_tokens = 8, .lengths = lengths, .data = {.size = 8}};
  auto const counts = [&](std::int64_t position) {
    Samples list;
    for (keel::MicroBatch const& batch : keel::plan_window(policy, position).share)
      list.push_back(batch.count);
    return list;
  };
  CHECK(counts(0) == Samples{3, 2});
  CHECK(counts(5) == Samples{1, 1});
  policy.padded = true;
  CHECK(counts(0) == Samples{2, 2, 1});
  policy.micro_tokens = 7;
  check_refused([&] { return counts(0); }, {"sample 5 has 8 tokens", "is 7"});
}

TEST_CASE("bad plans are refused with the name and value") {
  check_refused([] { return keel::plan_window(keel::LockedGlobalBatch{}, 0); },
                {"LockedGlobalBatch.samples", "is 0"});
  check_refused([] { return keel::plan_window(keel::FixedAccumulation{.micro = -2}, 0); },
                {"micro", "-2"});
  check_refused([] { return keel::plan_window(keel::FixedAccumulation{}, 0, 4, 4); }, {"rank 4"});
  check_refused(
      [] { return keel::plan_window(keel::FixedAccumulation{.data = {.shuffle = true}}, 0); },
      {"Dataset.size"});
}

TEST_CASE("a schedule chosen at run time is the one it holds") {
  auto const check = [](auto schedule) {
    CHECK(keel::AnySchedule(schedule).rate_factor(5) == schedule.rate_factor(5));
  };
  check(keel::ConstantRate{.warmup = 7});
  check(keel::LinearDecay{.total = 9});
  check(keel::CosineDecay{.total = 9});
  check(keel::PolynomialDecay{.total = 9, .power = 2});
  check(keel::InverseSqrtDecay{.warmup = 2});
  check_refused([] { keel::AnySchedule(keel::CosineDecay{}).validate(); }, {"CosineDecay.total"});
}

TEST_CASE("drop_last leaves out each epoch's short last batch") {
  keel::LockedGlobalBatch const policy{
      .samples = 32, .data = {.size = 100, .epochs = 2}, .drop_last = true};
  std::vector<std::int64_t> starts;
  for (keel::Window window = plan_window(policy, 0); window.samples > 0;
       window = plan_window(keel::AnyBatchSize(policy), window.end())) {
    CHECK(window.samples == 32);
    starts.push_back(window.first);
  }
  CHECK(starts == std::vector<std::int64_t>{0, 32, 64, 100, 132, 164});
  check_refused(
      [] {
        return plan_window(
            keel::FixedAccumulation{.steps = 6, .data = {.size = 5}, .drop_last = true}, 0);
      },
      {"all 5 samples", "takes 6"});
}

}  // namespace test
