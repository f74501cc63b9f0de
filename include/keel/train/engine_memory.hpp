#pragma once

#include <cstddef>
#include <vector>

#include <keel/ops/probes.hpp>
#include <keel/train/detail/engine/engine_settings.hpp>
#include <keel/train/detail/engine/step_runner.hpp>
#include <keel/train/detail/local/meeting_layout.hpp>
#include <keel/train/detail/recovery/snapshot.hpp>

namespace keel {

/// The bytes that an engine allocates. On the CPU back end, without offload, both are host memory.
struct EngineMemory {
  std::size_t device = 0;  ///< In the back end's memory.
  std::size_t host = 0;    ///< Offloaded state, snapshots and a few small buffers.
};

/// What an `Engine` with these arguments would allocate on one rank. Allocates none of it, and
/// needs no device or communicator. Borrowed tensors, activations and the communicator's own
/// buffers come on top.
/// @throws std::invalid_argument for a rank outside the world, and as the engine would.
template <Element T, class... Settings>
EngineMemory engine_memory(Parameters<T> const& params, int world, int rank,
                           Settings const&... settings) {
  using namespace detail;
  using Resolution = Resolve<T, Settings...>;
  check_rank(rank, world);
  TensorList const& tensors = tensors_of(params);
  EngineSettings const own = EngineSettings::from(settings...);
  ShardPlan const plan{own.sharding, own.local_steps ? 1 : world, own.local_steps ? 0 : rank};
  ShardLayout const layout(tensors, plan.world, plan.bucket_elements);
  StepSettings const step =
      for_engine(typename Resolution::type(settings...).settings, layout, plan);
  Arena device;
  Arena host;
  ShardBuffers const arrays(device, host, tensors, layout, plan);
  GroupTable const groups(tensors, step.groups);
  std::vector<Segment> const segments = arrays.segments(tensors, layout, plan);
  std::size_t const state = StepLayout::bytes(step, groups, tensors, segments);
  auto const recovery = pick<Kind::recovery>(settings..., NoRecovery{});
  validate(recovery);
  std::size_t meetings = 0;
  if (own.local_steps) {
    check_local_steps(*own.local_steps, groups, step.format,
                      count_kind<Kind::recovery, Settings...> > 0 && is_enabled(recovery));
    meetings = MeetingLayout::bytes(*own.local_steps, tensors, segments, world) +
               ProcessGroup<Cpu>::relay_bytes(1);
  }
  std::size_t const snapshots =
      static_cast<std::size_t>(snapshot_plan(recovery).keep) *
      bytes_of_snapshot(segments, groups, step.format, !plan.shards_state(), rank, world);
  std::size_t const probes =
      Resolution::probing
          ? ProbeAccess<Cpu>::bytes(pick<Kind::probing>(settings..., Probing{}).capacity)
          : 0;
  return {device.used() + ProcessGroup<Cpu>::relay_bytes(world) +
              RecordExchange<Cpu>::bytes(plan.world, tensors.scales()) + probes + meetings +
              (plan.offload ? 0 : state),
          host.used() + StepRunner<Cpu, Native<T>>::pinned_bytes(tensors) + snapshots +
              (plan.offload ? state : 0)};
}

}  // namespace keel
