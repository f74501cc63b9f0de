#include <stdexcept>

#include "support/backend.hpp"

namespace test {
namespace {

// NOLINTBEGIN(readability-make-member-function-const)
struct NeverConst {
  int limit = 1;
  void validate() {
    if (limit < 0) throw std::invalid_argument("the limit is negative");
  }
  std::string describe() { return keel::describe_settings("NeverConst", {{"limit", limit}}); }
  std::string name() { return "kind " + std::to_string(limit); }
  bool enabled() { return limit > 1; }
  keel::SnapshotPlan snapshots() { return {.keep = limit}; }
  [[nodiscard]] static keel::Action respond(keel::StepReport const& /*report*/) { return {}; }
};
// NOLINTEND(readability-make-member-function-const)

struct PlainMembers {
  bool enabled = false;
  keel::SnapshotPlan snapshots{.keep = 5};
  [[nodiscard]] bool validate() const { return enabled; }
  [[nodiscard]] static keel::Action respond(keel::StepReport const& /*report*/) { return {}; }
};

}  // namespace

TEST_CASE("an optional member counts even if it is not const") {
  keel::Parameters<float> const none;
  check_refused([&] { return keel::engine_memory(none, 1, 0, NeverConst{-1}); }, {"is negative"});
  CHECK(keel::detail::describe(NeverConst{7}) == "NeverConst.limit = 7\n");
  CHECK(keel::detail::kind_name(NeverConst{7}) == "kind 7");
  CHECK(!keel::detail::is_enabled(NeverConst{}));
  CHECK(keel::detail::snapshot_plan(NeverConst{3}).keep == 3);
}

TEST_CASE("an optional member counts as data too, and so does a validate() that returns false") {
  CHECK(!keel::detail::is_enabled(PlainMembers{}));
  CHECK(keel::detail::snapshot_plan(PlainMembers{}).keep == 5);
  check_refused([] { keel::detail::validate(PlainMembers{}); }, {"returned false", "PlainMembers"});
}

TEST_CASE("the guards' saved fields keep the names that checkpoints hold") {
  std::string names;
  auto const note = [&](std::string_view name, auto& /*value*/) { names.append(name) += ' '; };
  keel::SpikeGuard{}.start().fields(note);
  names += "| ";
  keel::DivergenceGuard{}.start().fields(note);
  CHECK(names ==
        "loss.level loss.spread loss.count norm.level norm.spread norm.count first last in_a_row | "
        "loss.level "
        "loss.spread loss.count noise.level noise.spread noise.count last first best usual "
        "quiet_step in_a_row ");
}

}  // namespace test
