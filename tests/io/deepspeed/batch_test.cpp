#include <cstdint>
#include <string>

#include "io/deepspeed/support.hpp"

namespace test {

std::string triple(std::string_view global, std::string_view micro, std::string_view steps) {
  return concat(R"({"train_batch_size": )", global, R"(, "train_micro_batch_size_per_gpu": )",
                micro, R"(, "gradient_accumulation_steps": )", steps, "}");
}

void check_triple(Reference const& c) {
  std::string const text =
      "{" +
      members_of(c["config"], {"train_batch_size", "train_micro_batch_size_per_gpu",
                               "gradient_accumulation_steps"}) +
      "}";
  auto const world = static_cast<int>(c["world_size"].integer());
  INFO(text << " on " << world);
  auto const read = [&] { return keel::parse_deepspeed(text, {.world = world}); };
  if (c["error"].is_null()) {
    keel::DeepSpeedConfig const config = read();
    CHECK(config.batch.samples == c["result"].at(0).integer());
    CHECK(config.batch.micro == c["result"].at(1).integer());
    CHECK(config.settings[2].value == concat(c["result"].at(2).integer()));
    CHECK(one_text(config.warnings).find("refuses") == std::string::npos);
  } else if (c["error"].text() == "no_batch_size") {
    check_refused(read, {"no batch size"});
  } else if (text.find(": 0,") != std::string::npos || text.find(": -") != std::string::npos) {
    check_refused(read, {"must be at least 1"});
  } else {
    keel::DeepSpeedConfig const config = read();
    std::int64_t taken = 0;
    for (int rank = 0; rank < world; ++rank) {
      taken += keel::plan_window(config.batch, 0, world, rank).share_samples();
    }
    CHECK(taken == c["config"]["train_batch_size"].integer());
    check_mentions(config.warnings.at(0), {"train_batch_size"});
  }
}

TEST_CASE("the batch keys follow DeepSpeed, and run exactly where they do not divide",
          "[reference]") {
  auto const cases = Reference::load("batch_triple.json")["cases"].items();
  REQUIRE_FALSE(cases.empty());
  for (Reference const& c : cases) check_triple(c);
}

TEST_CASE("a given global batch is the same on any cluster, and any other is warned of") {
  for (int const world : {64, 96, 128, 1024}) {
    auto const locked = keel::parse_deepspeed(triple("512", "1", "8"), {.world = world});
    CHECK(locked.batch.samples == 512);
    CHECK(locked.batch.micro == 1);
    CHECK((one_text(locked.warnings).find("disagree") == std::string::npos) == (world == 64));
    auto const loose = keel::parse_deepspeed(triple("null", "1", "8"), {.world = world});
    CHECK(loose.batch.samples == std::int64_t{8} * world);
    check_mentions(one_text(loose.warnings), {"follows the world size"});
  }
}

TEST_CASE("an accumulation that has to change is warned of") {
  auto const config = keel::parse_deepspeed(triple("32", "null", "3"), {.world = 8});
  CHECK(config.batch.micro == 2);
  check_mentions(one_text(config.warnings), {"does not divide", "2 round(s)"});
}

TEST_CASE("the program's batch sizes fill only what the file leaves open") {
  auto const batch = [](std::string const& text) {
    auto const config = keel::parse_deepspeed(
        text, {.world = 2, .defaults = {.global_batch = 60, .micro_batch = 3}});
    return concat(config.batch.samples, "/", config.batch.micro);
  };
  std::string const open = R"("auto")";
  CHECK(batch(triple(open, open, open)) == "60/3");
  CHECK(batch("{}") == "60/3");
  CHECK(batch(triple(open, "4", "8")) == "64/4");
  CHECK(batch(triple(open, open, "5")) == "60/6");
  CHECK(batch(triple("40", open, "5")) == "40/4");
  CHECK(batch(triple("40", "null", "null")) == "40/20");
  CHECK(batch(triple("null", open, "5")) == "30/3");
  CHECK(batch(triple("null", "4", open)) == "60/4");
  check_unreadable(triple(open, "4", open), {"train_batch_size, gradient_accumulation_steps"});
  check_unreadable(triple("8", open, open), {"train_micro_batch_size_per_gpu"});
}

TEST_CASE("a batch size that is no count is refused") {
  check_unreadable(triple("null", "2.5", "1"), {"train_micro_batch_size_per_gpu", "2.5"});
  check_unreadable(triple("true", "1", "1"), {"train_batch_size", "true"});
  check_unreadable(triple("1e15", "1", "1"), {"train_batch_size", "at most"});
  check_unreadable(triple("null", "1e12", "1e12"), {"2^40"});
}

}  // namespace test
