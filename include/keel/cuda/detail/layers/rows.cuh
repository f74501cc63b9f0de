#pragma once

#include <cstdint>

#include <keel/cuda/backend.cuh>
#include <keel/cuda/detail/layers/row_team.cuh>

namespace keel::detail {

using WarpTeam = CudaTeam<warp_threads, true>;
using BlockTeam = CudaTeam<row_block_threads, true>;
using StreamingTeam = CudaTeam<row_block_threads, false>;

template <RowTeam Team>
inline constexpr int block_threads = greatest(Team::threads, 4 * warp_threads);

/// The blocks that must fit an SM. 16 warps cap the registers at 128, and a team that holds no row
/// stays well below that unasked.
template <RowTeam Team>
inline constexpr int resident_blocks = Team::holds ? 16 * warp_threads / block_threads<Team> : 0;

template <TeamOp Op, RowTeam Team>
__global__ void __launch_bounds__(block_threads<Team>, resident_blocks<Team>)
    rows_kernel(Op op, std::int64_t items, int spare_quads) {
  constexpr int teams = block_threads<Team> / Team::threads;
  int const rank = teams > 1 ? warp_id() : 0;
  Team const team{reinterpret_cast<float4*>(launch_shared_memory()) + rank * spare_quads};
  for (std::int64_t item = std::int64_t{blockIdx.x} * teams + rank; item < items;
       item += std::int64_t{gridDim.x} * teams) {
    op(team, item);
  }
}

template <>
struct RowLoop<Cuda> {
  static constexpr bool on_host = false;

  template <TeamOp Op>
  static void run(Device<Cuda> const& device, Op const& op, RowPlan plan) {
    if constexpr (Op::teams == Teams::warps) {
      start<WarpTeam>(device, op, plan);
    } else {
      if constexpr (Op::teams == Teams::by_width) {
        if (plan.width <= WarpTeam::capacity) return start<WarpTeam>(device, op, plan);
        if (plan.width <= BlockTeam::capacity && has_room(device, spare_quads<Op>(plan)))
          return start<BlockTeam>(device, op, plan);
      }
      start<StreamingTeam>(device, op, plan);
    }
  }

 private:
  static constexpr int usual_shared_bytes = 48 << 10;  ///< What a block may have without asking.
  static constexpr int exchange_bytes = sizeof(BlockExchange<true>);

  template <TeamOp Op>
  static int spare_quads(RowPlan plan) {
    if constexpr (requires { Op::spare_rows; }) {
      return Op::spare_rows * quads_in(static_cast<int>(plan.width));
    } else {
      return 0;
    }
  }

  static int most_spare_bytes(Device<Cuda> const& device) {
    return device.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - exchange_bytes;
  }

  static bool has_room(Device<Cuda> const& device, int quads) {
    return quads == 0 || quads * pack_bytes <= most_spare_bytes(device);
  }

  template <RowTeam Team, TeamOp Op>
  static void start(Device<Cuda> const& device, Op const& op, RowPlan plan) {
    constexpr int teams = block_threads<Team> / Team::threads;
    int const quads = Team::holds ? spare_quads<Op>(plan) : 0;
    int const bytes = teams * quads * pack_bytes;
    if (teams == 1 && bytes + exchange_bytes > usual_shared_bytes) {
      // Always the most, because another thread may be about to launch it on wider rows.
      check_cuda(cudaFuncSetAttribute(reinterpret_cast<void const*>(rows_kernel<Op, Team>),
                                      cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      most_spare_bytes(device)),
                 "asking for ", bytes, " bytes of shared memory");
    }
    launch("rows", rows_kernel<Op, Team>,
           {device.target().capped(ceil_div(plan.items, teams)), block_threads<Team>, bytes},
           device.target().stream, op, plan.items, quads);
  }
};

}  // namespace keel::detail
