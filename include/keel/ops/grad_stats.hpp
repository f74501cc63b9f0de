#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <keel/math/detail/step/stats.hpp>
#include <keel/ops/call.hpp>

namespace keel {
namespace detail {

template <Backend B, Element T>
Segment gradient_segment(CallCheck<B>& check, std::size_t tensor, T const* grads,
                         std::int64_t count) {
  check.reads("input", tensor, grads, count);
  return segment_to_measure(grads, count);
}

}  // namespace detail

/// Norm, largest magnitude and non-finite values of an array, from one read. Waits for the result.
///
/// The norm is within 5e-6 of float64's whatever the magnitudes, and has the same bits on every
/// back end, instruction set, thread count and grid.
/// @throws std::invalid_argument for a bad array.
template <Backend B, Element T>
GradStats grad_stats(B backend, T const* grads, std::int64_t count) {
  using namespace detail;
  Device<B> const device(backend);
  CallCheck check(device, "grad_stats", 1);
  Segment segment = gradient_segment(check, 0, grads, count);
  CallTable const table(device, std::span<Segment>(&segment, 1));
  Results<B, GradRecord> const record(device);
  device.template stats<Native<T>>(table.get(), nullptr, record.get());
  return summarise(fetch(device, record.get()));
}

/// The same for each of many tensors and for all together, still in one read and one launch.
template <Backend B, TensorRange L>
ListStats grad_stats(B backend, L const& tensors) {
  using namespace detail;
  Device<B> const device(backend);
  CallCheck check(device, "grad_stats", std::ranges::size(tensors));
  std::vector<Segment> segments;
  segments.reserve(std::ranges::size(tensors));
  for (auto const& tensor : tensors) {
    segments.push_back(gradient_segment(check, segments.size(), std::ranges::data(tensor),
                                        std::ranges::ssize(tensor)));
  }
  number_rows(std::span(segments));
  for (Segment& segment : segments) segment.origin = segment.first_element;

  CallTable const table(device, std::span(segments));
  Results<B, GradRecord> const record(device);
  Results<B, ChunkStats> const chunks(device, table.get().chunks);
  device.template stats<Native<ElementIn<L>>>(table.get(), chunks.get(), record.get());

  ListStats stats{summarise(fetch(device, record.get())), {}};
  std::vector<ChunkStats> const measured = fetch(device, chunks.get(), table.get().chunks);
  stats.tensors.reserve(segments.size());
  for (Segment const& segment : segments) {
    stats.tensors.push_back(summarise(segment_record(segment, measured), segment.origin));
  }
  return stats;
}

}  // namespace keel
