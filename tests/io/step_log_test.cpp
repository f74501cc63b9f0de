#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <limits>
#include <sstream>

#include <keel/io/step_log.hpp>

#include "support/folder.hpp"

namespace test {

TEST_CASE("a log line is JSON whatever the names and numbers") {
  keel::StepReport report;
  report.attempts = 7;
  report.has_loss = true;
  report.loss = 0.1;
  report.grad_norm = std::numeric_limits<double>::quiet_NaN();
  CHECK(
      keel::to_json(report, {{"tokens/s", 2.5}, {"step", 1}}) ==
      R"({"step": 7, "loss": 0.1, "grad_norm": null, "loss_scale": 1, "lr": 0, "applied": false, )"
      R"("updates": 0, "metrics": {"tokens/s": 2.5, "step": 1}})");

  report.cause = keel::Cause::scale_too_high;
  report.action = keel::Action::retry;
  report.tensor = "a\"b\\c\n\xc3\xa9\xff\xed\xa0\x80\xf0\x9f\x99\x82\xc3";
  check_mentions(
      keel::to_json(report),
      {R"("cause": "scale_too_high", "action": "retry")",
       "\"tensor\": "
       "\"a\\\"b\\\\c\\u000a\xc3\xa9\\ufffd\\ufffd\\ufffd\\ufffd\xf0\x9f\x99\x82\\ufffd\""});
}

TEST_CASE("a continued log ends the line that a kill cut short") {
  std::string const path =
      std::filesystem::temp_directory_path() / keel::detail::concat("keel-log-", getpid());
  auto const contents = [&] { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); };
  std::string const line = keel::to_json({}) + '\n';
  std::ofstream(path) << "{\"st";
  keel::StepLog(path, keel::StepLog::Mode::append).write({});
  keel::StepLog(path, keel::StepLog::Mode::append).write({});
  CHECK(contents() == "{\"st\n" + line + line);
  keel::StepLog(path).write({});
  CHECK(contents() == line);
  std::filesystem::remove(path);
}

TEST_CASE("a log that cannot be written says where and why") {
  check_refused<std::system_error>([] { return keel::StepLog("/no/such/log"); },
                                   {"/no/such/log", "No such file"});
  if (!std::filesystem::exists("/dev/full")) skip("there is no /dev/full");
  check_refused<std::system_error>([] { keel::StepLog("/dev/full").write({}); }, {"No space left"});
}

TEST_CASE("a record that follows a failed write has its own line") {
  Folder const folder;
  keel::StepLog log(folder / "log");
  {
    SmallDisk const disk(4);
    check_refused<std::system_error>([&] { log.write({}); }, {"log'"});
  }
  log.write({});
  CHECK(read_file(folder / "log") == "{\"st\n" + keel::to_json({}) + '\n');
}

}  // namespace test
