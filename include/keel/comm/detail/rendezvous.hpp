#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <string>
#include <string_view>
#include <thread>

#include <keel/comm/launcher.hpp>
#include <keel/core/communicator.hpp>

namespace keel::detail {

/// Hands rank 0's message to the other ranks through files on a shared file system.
///
/// Each rank asks with a fresh random word, and takes only a reply that repeats it, so files left
/// by an earlier run are ignored. It then removes its files, which tells rank 0 that it has the
/// message.
class Rendezvous {
 public:
  Rendezvous(std::filesystem::path const& path, Launch launch, double timeout_seconds)
      : path_(path.string()), launch_(launch), timeout_(timeout_seconds) {
    check_timeout(timeout_seconds);
  }

  std::string broadcast(std::string const& message) const {
    return launch_.rank == 0 ? serve(message) : ask(message.size());
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::size_t word_size = 16;

  [[nodiscard]] std::string serve(std::string const& message) const {
    std::map<int, std::string> waiting;  // The word that each rank was last answered for.
    for (int rank = 1; rank < launch_.world; ++rank) waiting[rank];
    while (true) {
      std::erase_if(waiting, [&](auto const& entry) {
        return !entry.second.empty() && !std::filesystem::exists(file("ask", entry.first));
      });
      if (waiting.empty()) return message;
      for (auto& [rank, answered] : waiting) {
        std::string const word = read(file("ask", rank), word_size);
        if (word.empty() || word == answered) continue;
        write(file("reply", rank), word + message);
        answered = word;
      }
      pause(concat("rank ", waiting.begin()->first, " (and ", waiting.size() - 1, " more)"));
    }
  }

  [[nodiscard]] std::string ask(std::size_t size) const {
    std::random_device random;
    std::string word;
    while (word.size() < word_size) word += "0123456789abcdef"[random() % 16];
    write(file("ask", launch_.rank), word);
    while (true) {
      std::string const reply = read(file("reply", launch_.rank), word_size + size);
      if (reply.starts_with(word)) {
        std::filesystem::remove(file("reply", launch_.rank));
        std::filesystem::remove(file("ask", launch_.rank));
        return reply.substr(word_size);
      }
      pause("rank 0");
    }
  }

  [[nodiscard]] std::string file(std::string_view kind, int rank) const {
    return concat(path_, ".", kind, ".", rank);
  }

  /// Empty unless the file holds that many bytes.
  static std::string read(std::string const& name, std::size_t size) {
    std::string text(size, '\0');
    std::ifstream in(name, std::ios::binary);
    return in.read(text.data(), static_cast<std::streamsize>(size)) ? text : std::string();
  }

  /// Renamed into place, so that no reader sees half of it or none.
  static void write(std::string const& name, std::string const& text) {
    std::string const partial = name + ".partial";
    if (!(std::ofstream(partial, std::ios::binary) << text << std::flush)) {
      throw CommError(concat("keel: cannot write '", partial, "'"));
    }
    std::filesystem::rename(partial, name);
  }

  void pause(std::string const& awaited) const {
    if (std::chrono::duration<double>(Clock::now() - start_).count() > timeout_) {
      throw CommError(concat("keel: rank ", launch_.rank, " waited ", timeout_, " s at '", path_,
                             "' for ", awaited, ", which did not start or cannot see that folder"));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }

  std::string path_;
  Launch launch_;
  double timeout_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace keel::detail
