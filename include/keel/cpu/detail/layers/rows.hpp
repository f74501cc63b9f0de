#pragma once

#include <cstddef>
#include <cstdint>

#include <keel/cpu/backend.hpp>
#include <keel/cpu/detail/layers/row_team.hpp>

namespace keel::detail {

template <TeamOp Op>
struct RowsTask {
  Op const& op;
  std::int64_t begin;
  std::int64_t end;
  float* scratch;
  bool streams;

  template <InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    Op local = op;  // No store can alias a copy, so it stays in registers.
    CpuTeam<A> team{scratch, streams};
    for (std::int64_t item = begin; item < end; ++item) local(team, item);
    if (streams) finish_streaming();
  }
};

template <>
struct RowLoop<Cpu> {
  static constexpr bool on_host = true;

  template <TeamOp Op>
  static void run(Device<Cpu> const& device, Op const& op, RowPlan plan) {
    Cpu const cpu = device.settings();
    std::int64_t const elements = plan.items * plan.depth * plan.width;
    int const threads = threads_for(cpu.threads, least(plan.items, elements / elements_per_thread));
    bool const streams = worth_streaming(plan.unread_bytes);
    // Allocated here, because an exception may not leave a parallel region.
    std::int64_t const each = plan.keeps || streams ? ceil_div(plan.width, 16) * 16 : 0;
    Buffer<Cpu> const scratch(device, static_cast<std::size_t>(threads * each) * sizeof(float),
                              Lifetime::scratch);
    on_threads(threads, [&](int part, int parts) {
      dispatch(cpu.isa, RowsTask<Op>{op, plan.items * part / parts, plan.items * (part + 1) / parts,
                                     static_cast<float*>(scratch.data()) + part * each, streams});
    });
  }
};

}  // namespace keel::detail
