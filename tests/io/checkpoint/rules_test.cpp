#include "io/checkpoint/support.hpp"
#include "support/grouped_run.hpp"

namespace test {

TEST_CASE("a checkpoint knows each tensor's rule, and only a changed one starts fresh") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  auto const moments = [](GroupedRun const& run) {
    std::vector<std::vector<float>> all;
    all.reserve(GroupedRun::names.size());
    for (char const* name : GroupedRun::names) all.push_back(run.engine.slot(name, 0));
    return all;
  };
  auto const saved = on_ranks(2, [&](Rank& rank) {
    GroupedRun run(rank, {.stage = 3});
    run.step();
    checkpoints.save(run.engine);
    return moments(run);
  })[0];
  auto const resumed = [&](std::string const& with_lion) {
    return on_ranks(1, [&](Rank& rank) {
      GroupedRun run(rank, {.offload = true}, with_lion);
      std::string const notes = joined(checkpoints.resume(run.engine).notes);
      return std::pair(notes, moments(run));
    })[0];
  };

  auto const [no_notes, same] = resumed("matrix");
  CHECK(no_notes.find("rule") == std::string::npos);
  CHECK((same == saved));

  auto const [notes, changed] = resumed("gain");
  check_mentions(notes, {"the update rule was Lion and is now AdamW for 'matrix'",
                         "the update rule was AdamW and is now Lion for 'gain'"});
  CHECK((changed == std::vector{saved[0], std::vector<float>(40001), std::vector<float>(77)}));
}

TEST_CASE("slots that were saved under the compiler's name for a rule are still that rule's") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  RunView const saved =
      view_after(1, {}, [&](SmallRun& run) { checkpoints.save(run.start(2).engine()); });
  forge(checkpoints.list().at(0).path, "\"AdamW\"",
        keel::detail::concat("\"", typeid(keel::AdamW).name(), "\""));
  CHECK(saved == view_after(1, {}, [&](SmallRun& run) {
          static_cast<void>(checkpoints.resume(run.engine()));
        }));
}

}  // namespace test
