#include <memory_resource>

#include "support/engine.hpp"

namespace test {

class PeakMemory : public std::pmr::memory_resource {
 public:
  std::size_t peak = 0;

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    peak = std::max(peak, held_ += bytes);
    return std::memset(std::pmr::new_delete_resource()->allocate(bytes, alignment), 0xff, bytes);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    held_ -= bytes;
    std::pmr::new_delete_resource()->deallocate(data, bytes, alignment);
  }
  [[nodiscard]] bool do_is_equal(memory_resource const& other) const noexcept override {
    return this == &other;
  }

  std::size_t held_ = 0;
};

TEST_CASE("the memory estimate is the measured peak") {
  for (keel::Sharding const& sharding : strategies()) {
    INFO(describe(sharding));
    auto const ranks = on_ranks(3, [&](Rank& rank) {
      ToyModel<half> model(rank);
      PeakMemory memory;
      keel::Recovery const recovery{.rollback = {.keep = 3}};
      TestEngine<half, keel::Probing, keel::Recovery> engine{
          {.memory = &memory}, model.params, rank.comm, sharding, recovery};
      engine.initialize([&](keel::TensorInit const& tensor) { model.fill(tensor); });
      keel::MicroBatch const batch = engine.micro_batches().at(0);
      auto const pass = engine.begin(batch, 1);
      pass.finish(model(pass, batch));
      bool const applied = engine.step().applied();
      keel::EngineMemory const estimate =
          keel::engine_memory(model.params, 3, rank.number, sharding, keel::AnyScale{},
                              keel::AnyClip{}, keel::DivergenceGuard{}, keel::Probing{}, recovery);
      return std::tuple(memory.peak, estimate.device + estimate.host, applied);
    });
    for (auto const& [peak, estimate, applied] : ranks) {
      CHECK(peak == estimate);
      CHECK(applied);
    }
  }
}

TEST_CASE("the memory estimate of local steps is the measured peak") {
  for (keel::LocalSteps const& plan : {keel::LocalSteps{.every = 1}, keel::LocalSteps::diloco(1)}) {
    auto const ranks = on_ranks(3, [&](Rank& rank) {
      ToyModel<half> model(rank);
      PeakMemory memory;
      TestEngine<half> engine{{.memory = &memory}, model.params, rank.comm, plan};
      engine.initialize([&](keel::TensorInit const& tensor) { model.fill(tensor); });
      keel::MicroBatch const batch = engine.micro_batches().at(0);
      auto const pass = engine.begin(batch, 1);
      pass.finish(model(pass, batch));
      bool const met = engine.step().meeting.has_value();
      keel::EngineMemory const estimate =
          keel::engine_memory(model.params, 3, rank.number, plan, keel::AnyScale{}, keel::AnyClip{},
                              keel::DivergenceGuard{});
      return std::tuple(memory.peak, estimate.device + estimate.host, met);
    });
    for (auto const& [peak, estimate, met] : ranks) {
      CHECK(peak == estimate);
      CHECK(met);
    }
  }
}

TEST_CASE("each stage saves what it promises") {
  keel::Parameters<half> params;
  for (int layer = 0; layer < 400; ++layer) {
    params.declare(std::to_string(layer), 1 << 24, {.unit = std::to_string(layer)});
  }
  auto const check = [&]<keel::ShardingStrategy S = keel::Sharding>(S sharding, double device,
                                                                    double host) {
    keel::EngineMemory const memory = keel::engine_memory(params, 8, 3, sharding);
    auto const count = static_cast<double>(params.elements());
    // The margin is for two units' buffers and one bucket.
    check_near(static_cast<double>(memory.device) / count, device, 0, 0.04);
    check_near(static_cast<double>(memory.host) / count, host, 0, 0.01);
  };
  check({0}, 2 + 4 + 12, 0);
  check({1}, 2 + 4 + 12.0 / 8, 0);
  check({1, keel::Reduction::ordered}, 2 + 16.0 / 8, 0);
  check({2}, 2 + 16.0 / 8, 0);
  check({3}, 18.0 / 8, 0);
  check({.stage = 2, .offload = true}, 2, 18.0 / 8);
  check({.stage = 3, .offload = true}, 2.0 / 8, 18.0 / 8);
  check(keel::LocalSteps{}, 2 + 4 + 12 + 8, 0);
  check(keel::LocalSteps::diloco(), 2 + 4 + 12 + 12, 0);

  // Two snapshots, of which each rank holds an eighth even where it holds all of the state.
  for (int const stage : {0, 3}) {
    auto const host =
        keel::engine_memory(params, 8, 3, keel::Sharding{stage}, keel::Rollback{}).host;
    check_near(static_cast<double>(host) / static_cast<double>(params.elements()), 2 * 14.0 / 8, 0,
               0.01);
  }
}

}  // namespace test
