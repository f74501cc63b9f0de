#pragma once

#include <cstddef>
#include <vector>

#include <keel/train/detail/engine/engine_settings.hpp>
#include <keel/train/detail/engine/updater.hpp>
#include <keel/train/detail/step/extras.hpp>

namespace keel {

/// The bytes that an engine allocates. On the CPU back end, without offload, both are host memory.
struct EngineMemory {
  std::size_t device = 0;  ///< In the back end's memory.
  std::size_t host = 0;    ///< Offloaded state, snapshots and a few small buffers.
};

/// What an `Engine` with these arguments would allocate on one rank. Allocates none of it, and
/// needs no device or communicator. Borrowed tensors, activations and the communicator's own
/// buffers come on top.
template <Element T, class... Settings>
EngineMemory engine_memory(Parameters<T> const& params, int world, int rank,
                           Settings const&... settings) {
  using namespace detail;
  using Resolved = typename Resolve<Settings...>::type;
  check_rank(rank, world);
  TensorList const& tensors = tensors_of(params);
  auto const checked = EngineSettings<Resolved>::from(tensors, settings...);
  ShardPlan const plan{checked.sharding, world, rank};
  ShardLayout const layout(tensors, world, plan.bucket_elements);
  Arena device;
  Arena host;
  ShardBuffers const arrays(device, host, tensors, layout, plan);
  GroupTable const groups(tensors, checked.policies.rule, checked.policies.groups);
  std::vector<Segment> const segments = arrays.segments(tensors, layout, plan);
  std::size_t const state = StepLayout<Native<T>, Resolved>::bytes(groups, segments);
  std::size_t const snapshots =
      Extras<Cpu, Settings...>::snapshots(settings...) *
      snapshot_bytes<Native<T>, Resolved>(segments, tensors, groups, !plan.shards_state(), rank, world);
  return {device.used() + ProcessGroup<Cpu>::relay_bytes(world) +
              RecordExchange<Cpu>::bytes(world) +
              Extras<Cpu, Settings...>::device_bytes(settings...) + (plan.offload ? 0 : state),
          host.used() + Updater<Cpu, Native<T>, Resolved>::mail_bytes(tensors.all().size()) +
              snapshots + (plan.offload ? state : 0)};
}

}  // namespace keel
