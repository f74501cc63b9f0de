#pragma once

#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <string>

#include "support/catch.hpp"

namespace test {

using Path = std::filesystem::path;

/// A folder that lasts for a scope.
class Folder {
 public:
  Folder() { REQUIRE(mkdtemp(path_.data()) != nullptr); }
  Folder(Folder const&) = delete;
  ~Folder() { std::filesystem::remove_all(path_); }

  [[nodiscard]] Path path() const { return path_; }
  Path operator/(Path const& name) const { return path() / name; }

 private:
  std::string path_ = (std::filesystem::temp_directory_path() / "keel-XXXXXX").string();
};

inline std::string read_file(Path const& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

inline void write_file(Path const& path, std::string const& content) {
  std::ofstream(path, std::ios::binary) << content;
}

/// For a scope, a write past some size of file fails part of the way, as it does on a full disk.
class SmallDisk {
 public:
  explicit SmallDisk(rlim_t bytes) {
    REQUIRE(getrlimit(RLIMIT_FSIZE, &usual_) == 0);
    rlimit const small{bytes, usual_.rlim_max};
    REQUIRE(setrlimit(RLIMIT_FSIZE, &small) == 0);
  }
  SmallDisk(SmallDisk const&) = delete;
  ~SmallDisk() {
    setrlimit(RLIMIT_FSIZE, &usual_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  rlimit usual_{};
  void (*handler_)(int) = std::signal(SIGXFSZ, SIG_IGN);
};

using Names = std::set<std::string>;

inline Names listing(Path const& folder) {
  Names names;
  for (auto const& entry : std::filesystem::directory_iterator(folder))
    names.insert(entry.path().filename().string());
  return names;
}

}  // namespace test
