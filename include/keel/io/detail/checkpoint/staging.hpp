#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <thread>

#include <keel/io/detail/file/mapping.hpp>
#include <keel/io/detail/file/spare_memory.hpp>
#include <keel/train/detail/state/run_state.hpp>

namespace keel::detail::disk {

/// Host memory for a rank's whole part of a checkpoint. It is empty if the system has none.
class Staging {
 public:
  Staging() = default;

  explicit Staging(std::int64_t bytes)
      : mapping_(static_cast<std::size_t>(bytes), PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS, -1) {
#if defined(MADV_HUGEPAGE)
    // Small pages cost more to fault in than to fill.
    ::madvise(mapping_.data(), mapping_.size(), MADV_HUGEPAGE);
#endif
  }

  [[nodiscard]] std::byte* data() const { return mapping_.data(); }
  [[nodiscard]] std::int64_t size() const { return static_cast<std::int64_t>(mapping_.size()); }

 private:
  Mapping mapping_;
};

/// What one rank may take of a machine that it shares with others.
struct MachineShare {
  bool has_room = false;
  int threads = 1;
};

/// Collective. The ranks of one machine may together take half of its spare memory. Asking the
/// allocator is not enough: it promises more than there is, and the process is killed later.
inline MachineShare share_machine(RunState& state, std::int64_t bytes) {
  std::int64_t const spare = bytes > 0 ? spare_memory() : 0;
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  std::string const machine = concat(std::string_view(name.data()), "/");
  std::int64_t wanted = 0;
  int ranks = 0;
  for (std::string const& text : state.all_gather(concat(machine, bytes))) {
    if (!text.starts_with(machine)) continue;
    wanted += std::stoll(text.substr(machine.size()));
    ++ranks;
  }
  constexpr int most_threads = 8;  // Enough to fill the memory's bandwidth.
  auto const cores = static_cast<int>(std::thread::hardware_concurrency());
  return {wanted <= spare / 2, std::clamp(cores / (std::max)(ranks, 1), 1, most_threads)};
}

}  // namespace keel::detail::disk
