#pragma once

#include <cstdint>

#include <keel/cuda/backend.cuh>
#include <keel/cuda/row_team.cuh>

namespace keel::detail {

using WarpTeam = CudaTeam<warp_threads, true>;
using BlockTeam = CudaTeam<row_block_threads, true>;
using StreamingTeam = CudaTeam<row_block_threads, false>;

template <RowTeam Team>
inline constexpr int block_threads = greatest(Team::threads, 4 * warp_threads);

template <TeamOp Op, RowTeam Team>
__global__ void __launch_bounds__(block_threads<Team>) rows_kernel(Op op, std::int64_t items) {
  constexpr int teams = block_threads<Team> / Team::threads;
  for (std::int64_t item = std::int64_t{blockIdx.x} * teams + threadIdx.x / Team::threads;
       item < items; item += std::int64_t{gridDim.x} * teams) {
    op(Team{}, item);
  }
}

template <>
struct RowLoop<Cuda> {
  static constexpr bool on_host = false;

  template <TeamOp Op>
  static void run(Cuda cuda, Op const& op, RowPlan plan) {
    if constexpr (Op::teams == Teams::warps) {
      start<WarpTeam>(cuda, op, plan.items);
    } else if constexpr (Op::teams == Teams::blocks) {
      start<StreamingTeam>(cuda, op, plan.items);
    } else if (plan.width <= WarpTeam::capacity) {
      start<WarpTeam>(cuda, op, plan.items);
    } else if (plan.width <= BlockTeam::capacity) {
      start<BlockTeam>(cuda, op, plan.items);
    } else {
      start<StreamingTeam>(cuda, op, plan.items);
    }
  }

 private:
  template <RowTeam Team, TeamOp Op>
  static void start(Cuda cuda, Op const& op, std::int64_t items) {
    std::int64_t const blocks = ceil_div(items, block_threads<Team> / Team::threads);
    std::int64_t const limit = cuda.max_blocks > 0 ? cuda.max_blocks : 1 << 30;
    launch("rows", rows_kernel<Op, Team>, least(blocks, limit), block_threads<Team>, cuda.stream,
           op, items);
  }
};

}  // namespace keel::detail
