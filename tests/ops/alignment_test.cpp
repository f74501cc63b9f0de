#include <algorithm>
#include <random>

#include "support/array.hpp"

namespace test {

/// Tensors of seeded lengths in one array, each at a seeded distance from the last.
template <keel::Element T>
struct Scattered {
  static constexpr float gap_value = 3;

  std::vector<std::size_t> const& sizes;
  std::vector<std::size_t> starts;
  Array<T> array;

  /// With a `seed` of 0 for the gaps, every tensor is aligned.
  Scattered(std::vector<std::size_t> const& lengths, unsigned seed, unsigned value_seed)
      : sizes(lengths), array(laid_out(seed, value_seed)) {}

  [[nodiscard]] T* at(std::size_t tensor) const { return array.data() + starts[tensor]; }

  /// The tensors end to end. Nothing between them may have changed.
  [[nodiscard]] std::vector<T> gathered() const {
    std::vector<T> all = array.get();
    std::vector<T> inside;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      std::span const tensor(all.data() + starts[i], sizes[i]);
      inside.insert(inside.end(), tensor.begin(), tensor.end());
      std::ranges::fill(tensor, gap_value);
    }
    CHECK(same_bits(all, std::vector<T>(all.size(), gap_value)));
    return inside;
  }

 private:
  std::vector<T> laid_out(unsigned seed, unsigned value_seed) {
    std::mt19937 gaps(seed);
    std::vector<T> all;
    for (std::size_t const size : sizes) {
      all.resize(all.size() + (seed == 0 ? 64 - all.size() % 64 : gaps() % 9), gap_value);
      starts.push_back(all.size());
      for (T const value : random_values<T>(size, ++value_seed))
        all.push_back(std::abs(float{value}));
    }
    return all;
  }
};

inline std::vector<std::size_t> mixed_sizes() {
  std::mt19937 generator(1);
  std::vector<std::size_t> sizes{1000, 2001, 4096, 4097, 8200};
  for (std::size_t size = 1; size < 100; ++size) sizes.push_back(size);
  for (int i = 0; i < 40; ++i) sizes.push_back(240 + generator() % 40);
  return sizes;
}

TEMPLATE_TEST_CASE("an update has the same bits wherever its arrays lie, and stays inside them", "",
                   keel::Fp32State, keel::RemainderState, keel::StochasticState) {
  using Master = typename TestType::template Master<bfloat16>;
  using Kept = std::conditional_t<std::is_void_v<Master>, bfloat16, Master>;
  using Slot = typename TestType::Slot;
  std::vector<std::size_t> const sizes = mixed_sizes();
  auto const run = [&](Backend const& path, unsigned seed) {
    Scattered<bfloat16> const weights(sizes, seed, 1000);
    Scattered<bfloat16> const grads(sizes, 3 * seed, 2000);
    Scattered<Kept> const master(sizes, 5 * seed, 3000);
    Scattered<Slot> const first(sizes, 7 * seed, 4000);
    Scattered<Slot> const second(sizes, 11 * seed, 5000);
    std::vector<keel::UpdateTensor<bfloat16, bfloat16, TestType>> tensors;
    tensors.reserve(sizes.size());
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      tensors.push_back({weights.at(i),
                         grads.at(i),
                         static_cast<std::int64_t>(sizes[i]),
                         std::is_void_v<Master> ? nullptr : master.at(i),
                         {first.at(i), second.at(i)}});
    }
    keel::update_async(path, keel::AdamW{.lr = 0.1}, tensors,
                       {.zero_grads = true, .generator = keel::RandomBits::quadratic});
    auto const cleared = grads.gathered();
    CHECK(same_bits(cleared, std::vector<bfloat16>(cleared.size(), 0.0F)));
    return std::tuple(weights.gathered(), master.gathered(), first.gathered(), second.gathered());
  };
  auto const [weights, master, first, second] = run(backend(), 0);
  CHECK_FALSE(same_bits(weights, Scattered<bfloat16>(sizes, 0, 1000).gathered()));
  for (unsigned seed = 0; Backend const& path : paths()) {
    INFO(describe(path));
    auto const moved = run(path, ++seed);
    CHECK(same_bits(std::get<0>(moved), weights));
    CHECK(same_bits(std::get<1>(moved), master));
    CHECK(same_bits(std::get<2>(moved), first));
    CHECK(same_bits(std::get<3>(moved), second));
  }
}

// On a GPU a block shares each chunk of one long tensor, and a warp takes each of a mixed list.
TEMPLATE_TEST_CASE("a norm has the same bits at every alignment, alone or in a list", "", bfloat16,
                   float) {
  std::vector<std::size_t> const sizes = mixed_sizes();
  auto const norms = [&](unsigned seed) {
    Scattered<TestType> const grads(sizes, seed, 1);
    std::vector<std::span<TestType const>> tensors;
    tensors.reserve(sizes.size());
    for (std::size_t i = 0; i < sizes.size(); ++i) tensors.emplace_back(grads.at(i), sizes[i]);
    std::vector<double> each;
    for (keel::GradStats const& stats : keel::grad_stats(backend(), tensors).tensors)
      each.push_back(stats.norm);
    for (std::size_t i = 0; i < 5; ++i)
      CHECK(keel::grad_stats(backend(), grads.at(i), std::ssize(tensors[i])).norm == each[i]);
    return each;
  };
  auto const aligned = norms(0);
  for (unsigned seed = 1; seed <= 8; ++seed) CHECK(norms(seed) == aligned);
}

}  // namespace test
