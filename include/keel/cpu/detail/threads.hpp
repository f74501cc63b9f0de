#pragma once

#include <algorithm>
#include <cfenv>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>

#include <keel/core/table.hpp>

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace keel::detail {

/// Fewer elements than this take less time than waking a thread for them.
inline constexpr std::int64_t elements_per_thread = 8 * chunk_size;

/// Calls `work(row, begin, end)` for the chunks that start in a range of the table's elements.
template <Row R, std::invocable<R const&, std::int64_t, std::int64_t> Work>
void for_each_piece(Table<R> const& table, std::int64_t first, std::int64_t last, Work work) {
  std::span<R const> const rows = table.host_rows();
  auto row = std::ranges::partition_point(
      rows, [&](R const& r) { return r.first_element + r.count <= first; });
  for (; row != rows.end() && row->first_element < last; ++row) {
    auto const boundary = [&](std::int64_t element) {
      auto const inside = greatest<std::int64_t>(element - row->first_element, 0);
      return least(ceil_div(inside, chunk_size) * chunk_size, row->count);
    };
    if (boundary(first) < boundary(last)) work(*row, boundary(first), boundary(last));
  }
}

/// How many threads to use, of the `most` that the user allows, for work that `useful` could share.
inline int threads_for([[maybe_unused]] int most, [[maybe_unused]] std::int64_t useful) {
#if defined(_OPENMP)
  int const allowed = most > 0 ? most : omp_get_max_threads();
  return static_cast<int>(std::clamp<std::int64_t>(useful, 1, allowed));
#else
  return 1;
#endif
}

/// Calls `work(part, parts)` on each thread. OpenMP may grant fewer than `threads`.
template <std::invocable<int, int> Work>
void on_threads([[maybe_unused]] int threads, Work const& work) {
#if defined(_OPENMP)
  if (threads > 1) {
    // Workers round and flush as the caller does, or the thread count would show in the results.
    std::fenv_t callers;
    std::fegetenv(&callers);
#pragma omp parallel num_threads(threads)
    {
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&callers);
      work(omp_get_thread_num(), omp_get_num_threads());
      std::fesetenv(&own);
    }
    return;
  }
#endif
  work(0, 1);
}

/// Splits a table among threads, each of which adds to a `Sum` of its own, and merges those into
/// `total`, if there is one.
template <Row R, class Sum, std::invocable<R const&, std::int64_t, std::int64_t, Sum&> Work>
  requires requires(Sum sum) { sum.merge(sum); }
void split_table(int threads, Table<R> const& table, Sum* total, Work work) {
  int const team = threads_for(threads, table.elements / elements_per_thread);
  on_threads(team, [&](int part, int parts) {
    Sum sum{};
    for_each_piece(
        table, table.elements * part / parts, table.elements * (part + 1) / parts,
        [&](R const& row, std::int64_t begin, std::int64_t end) { work(row, begin, end, sum); });
    if (total == nullptr) return;
    if (parts == 1) return total->merge(sum);
#if defined(_OPENMP)
#pragma omp critical(keel_merge)
#endif
    total->merge(sum);
  });
}

}  // namespace keel::detail
