#include <unistd.h>

#include <filesystem>
#include <future>

#include <keel/comm/detail/rendezvous.hpp>

#include "support/catch.hpp"

namespace test {

TEST_CASE("a rendezvous ignores stale files and gives up on a missing rank") {
  auto const folder =
      std::filesystem::temp_directory_path() / ("keel-rendezvous-" + std::to_string(getpid()));
  std::filesystem::create_directories(folder);
  auto const broadcast = [&](int rank, std::string const& message, double seconds) {
    return keel::detail::Rendezvous(folder / "id", {rank, 3}, seconds).broadcast(message);
  };
  // A run in which the ranks miss each other leaves a request and its reply behind.
  check_refused<keel::CommError>([&] { broadcast(1, "???", 0.05); },
                                 {"rank 1 waited 0.05 s", "for rank 0"});
  check_refused<keel::CommError>([&] { broadcast(0, "old", 0.05); }, {"for rank 1 (and 1 more)"});
  REQUIRE(std::filesystem::exists(folder / "id.reply.1"));

  auto early = std::async(std::launch::async, broadcast, 1, "???", 60);
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  auto root = std::async(std::launch::async, broadcast, 0, "new", 60);
  CHECK(broadcast(2, "???", 60) == "new");
  CHECK(early.get() == "new");
  CHECK(root.get() == "new");
  CHECK(std::filesystem::is_empty(folder));
  std::filesystem::remove_all(folder);
  check_refused<keel::CommError>([&] { broadcast(1, "???", 1); },
                                 {"cannot write", folder.string()});
}

}  // namespace test
