#include <memory_resource>

#include "support/model.hpp"

namespace test {

/// Counts what it lends, and lends it dirty.
class CountingMemory : public std::pmr::memory_resource {
 public:
  std::size_t held = 0;
  int allocations = 0;

 private:
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    held += bytes;
    ++allocations;
    void* const data = device().allocate(bytes, keel::detail::Lifetime::state);
    device().upload(data, std::vector<char>(bytes, '\xff').data(), bytes);
    return data;
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t /*alignment*/) override {
    held -= bytes;
    device().deallocate(data, bytes, keel::detail::Lifetime::state);
  }
  [[nodiscard]] bool do_is_equal(memory_resource const& other) const noexcept override {
    return this == &other;
  }
};

TEST_CASE("state comes from the user's allocator in the size that was promised") {
  Single<half> const model(std::vector<half>(5000, 1));
  model.grads.fill(1);
  CountingMemory memory;
  Backend lending = backend();
  lending.memory = &memory;
  {
    Plain<half, keel::AdamW> first{lending, model.params};
    auto opt = std::move(first);
    opt.step();
    check_near(opt.master("w")[4999], 1 - 1e-3 - 1e-5, 1e-6);
    CHECK(memory.allocations == 1);
    CHECK(memory.held == keel::state_bytes(model.params));
    CHECK(memory.held == opt.state_bytes());
  }
  CHECK(memory.held == 0);
}

TEST_CASE("state holds only the arrays that rule and type need") {
  constexpr int count = 1 << 20;
  Tensor<half> const narrow(std::vector<half>(count, 0));
  Tensor<float> const wide(std::vector<float>(count, 0));
  keel::Parameters<half> with_master;
  keel::Parameters<half> without;
  keel::Parameters<half> frozen;
  narrow.add_to(with_master, "w");
  wide.add_to(without, "w");
  narrow.add_to(frozen, "w", {.frozen = true});
  auto const check_bytes = [&](std::size_t bytes, double each) {
    check_near(static_cast<double>(bytes) / count, each, 0, 0.02);
  };
  check_bytes(keel::state_bytes(with_master), 12);
  check_bytes(keel::state_bytes(without), 8);
  check_bytes(keel::state_bytes(frozen), 0);
  check_bytes(keel::state_bytes(with_master, keel::Lion{}), 8);
  check_bytes(keel::state_bytes(with_master, keel::Sgd{.momentum = 0.9}), 8);
  check_bytes(keel::state_bytes(with_master, keel::Sgd{}), 4);
  check_bytes(keel::state_bytes(without, keel::Sgd{}), 0);

  Single<bfloat16> const brain(std::vector<bfloat16>(count, 0));
  check_bytes(keel::state_bytes(brain.params, keel::RemainderState{}), 10);
  check_bytes(keel::state_bytes(brain.params, keel::StochasticState{}), 4);
  keel::StochasticState const unknown{.generator =
                                          std::bit_cast<keel::RandomBits>(std::uint8_t{7})};
  check_refused([&] { static_cast<void>(keel::state_bytes(brain.params, unknown)); },
                {"StochasticState.generator", "is 7"});
}

TEST_CASE("the visited state is all that a run needs to go back") {
  Single<half> const model({1, 2});
  Full<half, keel::AdamW> opt{backend(), model.params, keel::DynamicScale{.window = 2},
                              keel::LinearDecay{.total = 9}};
  model.grads.fill(300);
  opt.step();
  std::vector<std::pair<void*, std::vector<char>>> snapshot;
  opt.visit_state([&](keel::StateArray const& a) {
    snapshot.emplace_back(a.data,
                          keel::detail::fetch(device(), static_cast<char*>(a.data), a.bytes));
  });
  std::string const report = to_string(opt.step());
  auto const state = tensor_state(opt);

  opt.step();
  for (auto const& [data, bytes] : snapshot) device().upload(data, bytes.data(), bytes.size());
  CHECK(to_string(opt.step()) == report);
  CHECK((tensor_state(opt) == state));
}

TEST_CASE("running out of memory names the bytes and a remedy") {
  Single<half> const model({1.0F});
  Backend on = backend();
  on.memory = std::pmr::null_memory_resource();
  check_refused<std::bad_alloc>(
      [&] { return Plain<half, keel::Sgd>{on, model.params}; },
      {std::to_string(keel::state_bytes(model.params, keel::Sgd{})) + " bytes", "offload"});
#if defined(__CUDACC__)
  check_refused<keel::CudaError>(
      [] { return device().allocate(std::size_t{1} << 50, keel::detail::Lifetime::state); },
      {"1125899906842624 bytes", "offload"});
#endif
}

/// It keeps a master for every type of weight.
struct AlwaysMaster : keel::Fp32State {
  template <keel::Element W>
  using Master = float;

  KEEL_HD static auto load_weight(keel::ElementAccess auto io, void const* /*weights*/,
                                  float const* master) {
    return io.load(master);
  }
  template <keel::Element W, keel::math::Value V>
  KEEL_HD static void store_weight(keel::ElementAccess auto io, W* weights, float* master, V value,
                                   V in_range, keel::RoundingRng /*rng*/) {
    io.store(master, value);
    io.store(weights, in_range);
  }
};

TEST_CASE("a state policy that needs a master for fp32 weights is refused where there are such") {
  Single<half> model({1.0F});
  CHECK(keel::state_bytes(model.params, AlwaysMaster{}) == keel::state_bytes(model.params));
  Tensor<float> const gain({1.0F});
  gain.add_to(model.params, "gain");
  check_refused([&] { return keel::state_bytes(model.params, AlwaysMaster{}); },
                {"'gain' is fp32", "Master<float>"});
}

}  // namespace test
