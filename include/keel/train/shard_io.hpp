#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/math/detail/step/checksum.hpp>
#include <keel/ops/call.hpp>
#include <keel/train/detail/sharding/sharded_model.hpp>
#include <keel/train/detail/state/slice_values.hpp>

// Whole tensors into and out of their shards. All ranks take part, and each waits.
namespace keel {

/// A declared tensor to be given its first values, which are zero until then.
struct TensorInit {
  std::string_view name;
  Shape const& shape;
  std::span<float> values;  ///< In host memory.
};

namespace detail {

template <class S>
concept HoldsState = requires(S step) { step.segments(), step.device(); };

/// This rank's parts of one tensor.
struct TensorSlices {
  std::vector<TensorSlice> seen;  ///< The weights that the model reads, if the tensor is declared.
  std::vector<TensorSlice> held;  ///< What the step updates.
};

/// By tensor, so that writing all tensors takes one walk over the pieces.
template <Backend B, HoldsState Step>
std::vector<TensorSlices> slices_by_tensor(ShardedModel<B> const& shards, Step const& step) {
  std::vector<TensorSlices> all(shards.tensors.all().size());
  for (std::size_t b = 0; Bucket const& bucket : shards.layout.buckets()) {
    BucketView const weights = shards.arrays.buckets[b++].weights;
    if (shards.layout.strips()[bucket.strip].borrowed) continue;
    for (Piece const& piece : shards.plan.resident(bucket)) {
      Segment seen =
          segment_of(shards.tensors.all()[piece.tensor], piece.tensor, piece.offset, piece.count);
      seen.weights = weights.at(piece.place);
      all[piece.tensor].seen.push_back(step.slice(seen));
    }
  }
  for (Segment const& segment : step.segments())
    all[static_cast<std::size_t>(segment.tensor)].held.push_back(step.slice(segment));
  return all;
}

/// Writes this rank's part of a declared tensor: the weights that the model sees, and the masters.
template <Backend B, HoldsState Step>
void write_tensor(Device<B> const& device, Step& step, Tensor const& tensor,
                  TensorSlices const& slices, std::span<float const> values) {
  step.note_load();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (magnitude_bits(values[i]) <= largest_bits(tensor.weight_type)) continue;
    refuse("'", tensor.name, "' starts with ", values[i], " at index ", i, ", which ",
           name_of(tensor.weight_type), " cannot hold");
  }
  for (TensorSlice const& slice : slices.seen) write_precise(device, slice, slice.within(values));
  for (TensorSlice const& slice : slices.held)
    write_precise(step.device(), slice, slice.within(values));
}

/// Gives every rank rank 0's borrowed weights, and sets their masters.
template <Backend B, HoldsState Step>
void adopt_borrowed(ShardedModel<B> const& shards, Step& step) {
  ProcessGroup<B>& comm = shards.comm;
  comm.follow();
  for (Tensor const& tensor : shards.tensors.all()) {
    if (!tensor.declared && tensor.count > 0)
      comm.broadcast(tensor.weights, tensor.weight_region().bytes(), 0);
  }
  comm.join();
  for (Segment const& segment : step.segments()) {
    auto const index = static_cast<std::size_t>(segment.tensor);
    Tensor const& tensor = shards.tensors.all()[index];
    if (tensor.declared) continue;
    if (shards.plan.offload) {
      comm.main().download(segment.weights,
                           segment_of(tensor, index, segment.origin - tensor.origin, 0).weights,
                           static_cast<std::size_t>(segment.count * size_of(tensor.weight_type)));
    }
    step.refresh_master(segment);
  }
}

/// Puts a field together on every rank.
template <Backend B, HoldsState Step>
std::vector<float> read_tensor(ShardedModel<B> const& shards, Step& step, std::size_t index,
                               Field field) {
  Tensor const& tensor = shards.tensors.all()[index];
  if (tensor.options.frozen) refuse("'", tensor.name, "' is frozen, so it has no state");
  // Adding -0 changes no value, not even a zero of either sign.
  std::vector<float> values(static_cast<std::size_t>(tensor.count), -0.0F);
  for (Segment const& segment : step.segments()) {
    if (static_cast<std::size_t>(segment.tensor) == index)
      read_field(step.device(), step.slice(segment), field, values);
  }
  if (shards.plan.shards_state()) shards.comm.host_all_reduce(values);
  return values;
}

template <Element T, Backend Holder>
std::uint64_t checksum(Device<Holder> const& device, std::vector<Segment> rows) {
  Results<Holder, ElementSummary> const summary(device);
  device.elementwise(CallTable(device, std::span(rows)).get(), Checksum<T>{}, summary.get());
  return fetch(device, summary.get()).checksum;
}

template <Element T, Backend B, HoldsState Step>
std::uint64_t master_digest(ShardedModel<B> const& shards, Step& step) {
  std::vector<Segment> rows(step.segments().begin(), step.segments().end());
  for (Segment& row : rows) {
    if (row.master == nullptr || step.slice(row).master.type != DType::f32) continue;
    row.weights = std::exchange(row.master, nullptr);
    row.weight_type = DType::f32;
  }
  std::uint64_t const own = checksum<T>(step.device(), std::move(rows));
  if (!shards.plan.shards_state()) return own;
  std::uint64_t sum = 0;
  for (std::uint64_t const part : shards.comm.host_all_gather(own)) sum += part;
  return sum;
}

}  // namespace detail
}  // namespace keel
