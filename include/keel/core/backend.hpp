#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <keel/core/detail/regions.hpp>
#include <keel/core/table.hpp>

namespace keel {
namespace detail {

/// The loops, loads and stores of a back end. Each back end specialises it, with these members
/// besides the ones that `Backend` checks:
///
///   phase(name)                       a guard that names the work of its scope for a profiler
///   store(T* to, T value)             one write, in order with other work, without waiting
///   store_bytes(to, from, bytes)      the same for a few thousand bytes
///   stats<T>(table, chunks, record)   gradient statistics; `chunks` may be null. A second type
///                                     after `T` serves a table with both 16-bit formats
///   elementwise(table, op, summary)     runs a `RowOp` over every element; `summary` may be null
///   write_and_measure(table, op, record, summary)
///                                     an `elementwise` that writes fp32 gradients, and their
///                                     `stats`
///   add_squares(table, op, sums)      adds the squares of what a `ReadDirections` gives to each
///                                     tensor's `SquareSums`
///   settings()                        the back end itself
///   decide(task, count)               task.once(), then task.each(i) for i below `count`
template <class B>
class Device;

template <class Task>
concept DecisionTask = std::is_trivially_copyable_v<Task> && requires(Task const task) {
  task.once();
  task.each(std::int64_t{});
};

/// A side queue for collectives and the work between them, which runs in order. Each back end
/// specialises it; `ProcessGroup` describes the members.
template <class B>
class Streams;

enum class Lifetime : std::uint8_t {
  state,    ///< Lives as long as its owner.
  scratch,  ///< Serves one call, and may be released while that call's work is still queued.
  pinned,   ///< The host's. A device can copy to and from it without waiting.
};

/// What to do when there is no memory for that.
constexpr char const* memory_remedy(Lifetime lifetime) {
  if (lifetime == Lifetime::scratch) return "free some memory, or pass fewer tensors in one call";
  if (lifetime == Lifetime::pinned)
    return "offloaded state and snapshots need less on more ranks, or with a smaller Rollback.keep";
  return "state_bytes and engine_memory give the need, which a higher ZeRO stage on more ranks, "
         "offload or a smaller StatePolicy lowers";
}

/// Every allocation is aligned to this many bytes.
inline constexpr std::size_t allocation_alignment = 256;

}  // namespace detail

/// Where tensors live and kernels run: `Cpu` or `Cuda`.
template <class B>
concept Backend = requires(detail::Device<B> const device, void* data, std::size_t bytes,
                           detail::Lifetime lifetime, detail::Region const& region) {
  { device.allocate(bytes, lifetime) } -> std::same_as<void*>;
  device.deallocate(data, bytes, lifetime);
  device.check(region);            // Refuses memory that kernels cannot use.
  device.zero(data, bytes);        // Enqueues.
  device.copy(data, data, bytes);  // Enqueues. Either side may be pinned memory.
  device.synchronize();
  device.upload(data, data, bytes);    // The source may be reused on return. May wait.
  device.download(data, data, bytes);  // Waits.
};

}  // namespace keel
