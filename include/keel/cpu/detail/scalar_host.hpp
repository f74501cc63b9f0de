#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>

#include <keel/core/detail/memory.hpp>
#include <keel/cpu/detail/stats.hpp>

namespace keel::detail {

/// Out of line, so that the rare path is compiled once and not once an instruction set.
template <Body B>
[[gnu::noinline]] void run_one_by_one(B const& body, std::int64_t begin, std::int64_t end,
                                      ElementSummary& summary) {
  for (std::int64_t i = begin; i < end; i += body_step<B>) run_one(body, i, end, summary);
}

/// The members of a `Device` that are the same for any back end on the host.
struct HostDevice {
  static void check(Region const& region) { region.check(); }

  struct [[maybe_unused]] NoPhase {};
  [[nodiscard]] static NoPhase phase(char const* /*name*/) { return {}; }

  static void zero(void* data, std::size_t bytes) {
    if (bytes > 0) std::memset(data, 0, bytes);
  }
  static void upload(void* to, void const* from, std::size_t bytes) {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  static void download(void* to, void const* from, std::size_t bytes) { upload(to, from, bytes); }

  static void copy(void* to, void const* from, std::size_t bytes) { upload(to, from, bytes); }
  static void store_bytes(void* to, void const* from, std::size_t bytes) {
    upload(to, from, bytes);
  }
  static void synchronize() {}

  template <std::copyable T>
  static void store(T* to, T const& value) {
    *to = value;
  }

  template <DecisionTask Task>
  static void decide(Task const& task, std::int64_t count) {
    task.once();
    for (std::int64_t i = 0; i < count; ++i) task.each(i);
  }
};

/// The back end that others are checked against: one thread, and one element at a time. It needs no
/// header of intrinsics.
struct ScalarHost {};

template <>
class Device<ScalarHost> : public HostDevice {
 public:
  [[nodiscard]] static void* allocate(std::size_t bytes, Lifetime /*lifetime*/) {
    return ::operator new(bytes, std::align_val_t{allocation_alignment});
  }
  static void deallocate(void* data, std::size_t /*bytes*/, Lifetime /*lifetime*/) noexcept {
    ::operator delete(data, std::align_val_t{allocation_alignment});
  }

  template <Element T>
  static void stats(Table<Segment> const& table, ChunkStats* chunks, GradRecord* record) {
    for (Segment const& row : table.host_rows()) {
      row.grad_type == DType::f32 ? StatsTask<float>{row, 0, row.count, chunks, *record}(Scalar{})
                                  : StatsTask<T>{row, 0, row.count, chunks, *record}(Scalar{});
    }
  }

  template <RowOp Op>
  static void elementwise(Table<typename Op::row_type> const& table, Op const& op,
                          ElementSummary* summary) {
    ElementSummary sum{};
    for (auto const& row : table.host_rows()) op(row, Loop{row.count, sum});
    if (summary != nullptr) summary->merge(sum);
  }

 private:
  struct Loop {
    using is_body_loop = void;

    std::int64_t count;
    ElementSummary& summary;

    template <Body B>
    void operator()(B const& body) const {
      run_one_by_one(body, 0, count, summary);
      if constexpr (TallyingBody<B>) body.add_tally({}, true);
    }
  };
};

}  // namespace keel::detail
