#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory_resource>

#include <keel/core/detail/memory.hpp>
#include <keel/cpu/detail/elementwise.hpp>
#include <keel/cpu/detail/stats.hpp>
#include <keel/cpu/detail/tensor_norms.hpp>
#include <keel/cpu/detail/threads.hpp>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace keel {

/// The CPU back end. No result depends on `threads` or `isa`. A call that is given a negative
/// `threads`, or an `isa` that the processor lacks, throws `std::invalid_argument`.
struct Cpu {
  int threads = 0;           ///< The most OpenMP threads to use, or 0 for OpenMP's own choice.
  Isa isa = Isa::automatic;  ///< The code path: see `select_isa`.
  std::pmr::memory_resource* memory = nullptr;  ///< Supplies optimizer state, if given. Borrowed.
};

namespace detail {

/// Only advice: the memory works the same if the system declines.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::size_t page = std::size_t{2} << 20;
  if (bytes < 2 * page) return;
  std::size_t const lead = page - reinterpret_cast<std::uintptr_t>(data) % page;
  ::madvise(static_cast<std::byte*>(data) + lead, (bytes - lead) / page * page, MADV_HUGEPAGE);
#endif
}

template <>
class Device<Cpu> : public HostDevice {
 public:
  explicit Device(Cpu cpu) : cpu_{cpu.threads, select_isa(cpu.isa), cpu.memory} {
    check_at_least("Cpu.threads", cpu.threads, 0);
  }

  /// With the instruction set chosen.
  [[nodiscard]] Cpu const& settings() const { return cpu_; }

  [[nodiscard]] void* allocate(std::size_t bytes, Lifetime lifetime) const {
    void* const data = resource(lifetime).allocate(bytes, allocation_alignment);
    if (cpu_.memory == nullptr) prefer_huge_pages(data, bytes);
    return data;
  }

  void deallocate(void* data, std::size_t bytes, Lifetime lifetime) const noexcept {
    resource(lifetime).deallocate(data, bytes, allocation_alignment);
  }

  template <Element T, Element Other = T>
  void stats(Table<Segment> const& table, ChunkStats* chunks, GradRecord* record) const {
    split_table(cpu_.threads, table, record,
                [&](Segment const& segment, std::int64_t begin, std::int64_t end, GradRecord& sum) {
                  if (segment.grad_type == DType::f32) {
                    dispatch(cpu_.isa, StatsTask<float>{segment, begin, end, chunks, sum});
                  } else if (!std::same_as<T, Other> && segment.grad_type == dtype_of<Other>) {
                    dispatch(cpu_.isa, StatsTask<Other>{segment, begin, end, chunks, sum});
                  } else {
                    dispatch(cpu_.isa, StatsTask<T>{segment, begin, end, chunks, sum});
                  }
                });
  }

  template <RowOp Op>
  void elementwise(Table<typename Op::row_type> const& table, Op const& op,
                   ElementSummary* summary) const {
    split_table(cpu_.threads, table, summary,
                [&](typename Op::row_type const& row, std::int64_t begin, std::int64_t end,
                    ElementSummary& sum) { op(row, CpuLoop{cpu_.isa, begin, end, sum}); });
  }

  /// Chunk by chunk, so that the statistics read only the first-level cache.
  template <RowOp Op>
  void write_and_measure(Table<Segment> const& table, Op const& op, GradRecord* record,
                         ElementSummary* summary) const {
    Measured total{};
    split_table(cpu_.threads, table, &total,
                [&](Segment const& segment, std::int64_t begin, std::int64_t end, Measured& sum) {
                  for (std::int64_t at = begin; at < end; at += chunk_size) {
                    std::int64_t const stop = least(at + chunk_size, end);
                    op(segment, CpuLoop{cpu_.isa, at, stop, sum.summary});
                    dispatch(cpu_.isa, StatsTask<float>{segment, at, stop, nullptr, sum.record});
                  }
                });
    record->merge(total.record);
    if (summary != nullptr) summary->merge(total.summary);
  }

  template <RowOp Op>
  void add_squares(Table<Segment> const& table, Op const& op, SquareSums* sums) const {
    split_table(cpu_.threads, table, static_cast<ElementSummary*>(nullptr),
                [&](Segment const& row, std::int64_t begin, std::int64_t end, ElementSummary&) {
                  op(row, SquaresLoop{cpu_.isa, begin, end, sums[row.tensor]});
                });
  }

 private:
  struct Measured {
    GradRecord record;
    ElementSummary summary;

    void merge(Measured const& other) {
      record.merge(other.record);
      summary.merge(other.summary);
    }
  };

  [[nodiscard]] std::pmr::memory_resource& resource(Lifetime lifetime) const {
    bool const users = cpu_.memory != nullptr && lifetime != Lifetime::scratch;
    return users ? *cpu_.memory : *std::pmr::new_delete_resource();
  }

  Cpu cpu_;
};

}  // namespace detail

static_assert(Backend<Cpu>);

}  // namespace keel
