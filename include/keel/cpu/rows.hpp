#pragma once

#include <cstddef>
#include <cstdint>

#include <keel/cpu/backend.hpp>
#include <keel/cpu/row_team.hpp>

namespace keel::detail {

template <TeamOp Op>
struct RowsTask {
  Op const& op;
  std::int64_t begin;
  std::int64_t end;
  float* scratch;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    Op local = op;  // No store can alias a copy, so it stays in registers.
    CpuTeam<A> team{scratch};
    for (std::int64_t item = begin; item < end; ++item) local(team, item);
  }
};

template <>
struct RowLoop<Cpu> {
  static constexpr bool on_host = true;

  template <TeamOp Op>
  static void run(Cpu cpu, Op const& op, RowPlan plan) {
    Isa const isa = select_isa(cpu.isa);
    std::int64_t const elements = plan.items * plan.depth * plan.width;
    int const threads = threads_for(cpu.threads, least(plan.items, elements / elements_per_thread));
    // Allocated here, because an exception may not leave a parallel region.
    std::int64_t const each = plan.keeps ? ceil_div(plan.width, 16) * 16 : 0;
    Buffer<Cpu> const scratch(Device<Cpu>({.isa = isa}),
                              static_cast<std::size_t>(threads * each) * sizeof(float),
                              Lifetime::scratch);
    on_threads(threads, [&](int share, int shares) {
      dispatch(isa, RowsTask<Op>{op, plan.items * share / shares, plan.items * (share + 1) / shares,
                                 static_cast<float*>(scratch.data()) + share * each});
    });
  }
};

}  // namespace keel::detail
