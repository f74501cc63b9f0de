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
    int const shares = threads_for(cpu, plan);
    // Allocated here, because an exception may not leave a parallel region.
    std::int64_t const each = plan.keeps ? ceil_div(plan.width, 16) * 16 : 0;
    Buffer<Cpu> const scratch(Device<Cpu>({.isa = isa}),
                              static_cast<std::size_t>(shares * each) * sizeof(float),
                              Lifetime::scratch);
    auto const run_share = [&](int share) {
      dispatch(isa, RowsTask<Op>{op, plan.items * share / shares, plan.items * (share + 1) / shares,
                                 static_cast<float*>(scratch.data()) + share * each});
    };
    if (shares == 1) return run_share(0);
#if defined(_OPENMP)
#pragma omp parallel for num_threads(shares) schedule(static)
#endif
    for (int share = 0; share < shares; ++share) run_share(share);
  }

 private:
  static int threads_for([[maybe_unused]] Cpu cpu, [[maybe_unused]] RowPlan plan) {
#if defined(_OPENMP)
    std::int64_t const useful =
        least(plan.items, plan.items * plan.depth * plan.width / elements_per_thread);
    int const allowed = cpu.threads > 0 ? cpu.threads : omp_get_max_threads();
    return greatest(static_cast<int>(least<std::int64_t>(useful, allowed)), 1);
#else
    return 1;
#endif
  }
};

}  // namespace keel::detail
