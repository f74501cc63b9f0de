#include <keel/io/export_weights.hpp>
#include <keel/io/load_weights.hpp>

#include "io/checkpoint/support.hpp"

namespace test {

TEST_CASE("a checkpoint moves between device memory and offloaded memory") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  RunView const unbroken = view_after(1, {.wide = 5000}, [](SmallRun& run) { run.start(4); });
  auto const go_on = [&](SmallRun& run) {
    if (checkpoints.resume(run.engine()).fresh) run.start(0);
    checkpoints.save(run.train(1).engine());
  };
  view_after(2, {.stage = 3, .offload = true, .wide = 5000}, go_on);
  view_after(2, {.stage = 0, .wide = 5000}, go_on);
  view_after(3, {.stage = 0, .offload = true, .wide = 5000}, go_on);
  CHECK(unbroken == view_after(2, {.stage = 3, .offload = true, .wide = 5000}, go_on));
}

TEST_CASE("weights alone go from a device to a file and into offloaded memory") {
  Folder const folder;
  RunView const saved = view_after(2, {.stage = 3, .wide = 5000}, [&](SmallRun& run) {
    keel::export_weights(run.start(2).engine(), folder / "weights");
  });
  RunView const loaded =
      view_after(2, {.stage = 1, .offload = true, .wide = 5000}, [&](SmallRun& run) {
        static_cast<void>(keel::load_weights(run.engine(), folder / "weights"));
      });
  for (std::size_t const master : {0, 3, 6}) CHECK(loaded.arrays[master] == saved.arrays[master]);
}

}  // namespace test
