#pragma once

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include <keel/io/detail/file/file.hpp>

namespace keel::detail::disk {

/// The number after the word `key` in one of the kernel's files, or with no key its first word.
inline std::optional<std::int64_t> kernel_number(Path const& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key;) {
    if (!(file >> word)) return {};
  }
  std::int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// The bytes that this process can still take: the least that the machine and each control group
/// around it have left, as under a container or Slurm. No limit where the system does not say.
inline std::int64_t spare_memory(Path const& root = "/") {
  auto const available = kernel_number(root / "proc/meminfo", "MemAvailable:");
  std::int64_t spare = available ? *available * 1024 : (std::numeric_limits<std::int64_t>::max)();

  struct Version {
    std::string_view marker;
    char const *mount, *limit, *usage, *cache;
  };
  constexpr Version versions[] = {
      {"::/", "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"},
      {":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
       "total_inactive_file"}};
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (auto const& [marker, mount, limit, usage, cache] : versions) {
      std::size_t const at = line.find(marker);
      if (at == std::string::npos) continue;
      for (Path group = line.substr(at + marker.size());; group = group.parent_path()) {
        Path const folder = root / mount / group;
        if (auto const most = kernel_number(folder / limit)) {
          std::int64_t const held = kernel_number(folder / usage).value_or(0) -
                                    kernel_number(folder / "memory.stat", cache).value_or(0);
          spare = (std::min)(spare, *most - (std::max)(held, std::int64_t{0}));
        }
        if (!group.has_relative_path()) break;
      }
    }
  }
  return spare;
}

}  // namespace keel::detail::disk
