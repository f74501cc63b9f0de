// Runs under mpirun, one tag at a time.

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <vector>

#include <keel/comm/mpi.hpp>
#include <keel/keel.hpp>

#include "support/catch.hpp"
#include "support/mpi_world.hpp"

namespace test {

void finish(keel::Mpi const& mpi) {
  while (!mpi.ready()) std::this_thread::yield();
}

TEST_CASE("MPI must have been started", "[collectives]") {
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) check_refused([] { return keel::Mpi(); }, {"MPI_Init_thread"});
  check_refused([] { return world({.timeout_seconds = 0}); }, {"time limit", "is 0"});
}

TEST_CASE("collectives are right whole and in pieces", "[collectives]") {
  for (std::size_t const limit : {std::size_t{1} << 30, std::size_t{20}}) {
    keel::Mpi const mpi = world({.max_message_bytes = limit});
    constexpr std::size_t count = 13;
    auto const size = static_cast<std::size_t>(mpi.size());
    auto const rank = static_cast<std::size_t>(mpi.rank());
    // Element i of rank r is 1000 r + i.
    auto const values = [&](auto element) {
      std::vector<float> list(size * count);
      for (std::size_t i = 0; i < list.size(); ++i) list[i] = static_cast<float>(element(i));
      return list;
    };
    auto const own = values([&](std::size_t i) { return 1000 * rank + i; });
    auto const sums = values([&](std::size_t i) { return 500 * size * (size - 1) + size * i; });
    auto const after = [&](auto collective) {
      std::vector<float> data = own;
      collective(data.data());
      finish(mpi);
      return data;
    };
    CHECK(after([&](float* data) { mpi.broadcast({}, data, 4 * own.size(), 1); }) ==
          values([](std::size_t i) { return 1000 + i; }));
    CHECK(after([&](float* data) { mpi.all_gather({}, data + rank * count, data, 4 * count); }) ==
          values([](std::size_t i) { return 1000 * (i / count) + i; }));
    CHECK(after([&](float* data) { mpi.all_gather({}, own.data(), data, 4 * count); }) ==
          values([](std::size_t i) { return 1000 * (i / count) + i % count; }));
    CHECK(after([&](float* data) { mpi.all_to_all({}, own.data(), data, 4 * count); }) ==
          values([&](std::size_t i) { return 1000 * (i / count) + rank * count + i % count; }));
    CHECK(after([&](float* data) { mpi.all_reduce({}, data, own.size()); }) == sums);
    auto const scattered = after([&](float* data) { mpi.reduce_scatter({}, data, count); });
    CHECK(std::equal(&sums[rank * count], &sums[rank * count] + count, &scattered[rank * count]));
  }
}

TEST_CASE("a part can be past 2^31 bytes", "[large]") {
  keel::Mpi const mpi = world();
  REQUIRE(mpi.size() == 2);
  constexpr std::size_t bytes = (std::size_t{1} << 31) + 9;
  std::vector<char> all(2 * bytes);
  char* const own = all.data() + static_cast<std::size_t>(mpi.rank()) * bytes;
  own[0] = own[bytes - 1] = static_cast<char>('a' + mpi.rank());
  mpi.all_gather({}, own, all.data(), bytes);
  finish(mpi);
  CHECK(std::string{all[0], all[bytes - 1], all[bytes], all[2 * bytes - 1]} == "aabb");
}

TEST_CASE("a rank that freezes in mid-step ends the others with an error", "[frozen]") {
  finish(world());  // Ranks may start more than the time limit apart.
  keel::Parameters<float> params;
  for (char const* unit : {"a", "b"}) params.declare(unit, 50000, {.unit = unit});
  keel::Engine engine{keel::Cpu{}, params, world({.timeout_seconds = 3}), keel::Zero3{}};
  engine.initialize([](keel::TensorInit const& /*tensor*/) {});
  bool frozen = false;
  try {
    while (true) {
      auto const pass = engine.begin(engine.micro_batches().at(0), 1);
      static_cast<void>(pass.backward("b"));
      frozen = engine.attempts() == 2;
      if (frozen && engine.rank() == 1) std::raise(SIGSTOP);
      pass.finish(1);
      engine.step();
    }
  } catch (keel::CommError const& error) {
    if (frozen) std::cout << error.what() << '\n' << std::flush;
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

}  // namespace test
