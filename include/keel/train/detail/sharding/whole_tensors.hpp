#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <keel/math/detail/step/checksum.hpp>
#include <keel/ops/call.hpp>
#include <keel/train/detail/sharding/sharded_model.hpp>
#include <keel/train/detail/state/slice_values.hpp>
#include <keel/train/detail/step/step.hpp>

// Whole tensors into and out of their shards. All ranks take part, and each waits.
namespace keel::detail {

/// This rank's parts of one tensor.
struct TensorSlices {
  std::vector<TensorSlice> seen;  ///< The weights that the model reads, if the tensor is declared.
  std::vector<TensorSlice> held;  ///< What the step updates.
};

/// By tensor, so that writing all tensors takes one walk over the pieces.
template <Backend B>
std::vector<TensorSlices> slices_by_tensor(ShardedModel<B> const& model, Step const& step) {
  std::vector<TensorSlices> all(model.tensors.all().size());
  for (std::size_t b = 0; Bucket const& bucket : model.layout.buckets()) {
    BucketView const weights = model.arrays.buckets[b++].device[Form::weights];
    Strip const& strip = model.layout.strips()[bucket.strip];
    if (strip.borrowed || !strip.lends(Form::weights)) continue;
    for (Piece const& piece : model.plan.resident(bucket)) {
      Segment seen =
          segment_of(model.tensors.all()[piece.tensor], piece.tensor, piece.offset, piece.count);
      seen.weights = weights.at(piece.place);
      all[piece.tensor].seen.push_back(step.slice(seen));
    }
  }
  for (Segment const& segment : step.segments())
    all[static_cast<std::size_t>(segment.tensor)].held.push_back(step.slice(segment));
  return all;
}

/// Writes this rank's part of a declared tensor: the weights that the model sees, and the masters.
template <Backend B>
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
    write_precise(step.memory(), slice, slice.within(values));
}

/// Gives every rank rank 0's weights of some borrowed tensors, and sets their masters.
template <Backend B, std::predicate<std::size_t> Chosen>
void broadcast_borrowed(ProcessGroup<B>& comm, ShardedModel<B> const& model, Step& step,
                        Chosen chosen) {
  step.note_load();  // Also on a rank that holds no part of those weights.
  comm.follow();
  for (std::size_t index = 0; Tensor const& tensor : model.tensors.all()) {
    if (chosen(index++) && !tensor.declared && tensor.count > 0)
      comm.broadcast(tensor.weights, tensor.weight_region().bytes(), 0);
  }
  comm.join();
  for (Segment const& segment : step.segments()) {
    auto const index = static_cast<std::size_t>(segment.tensor);
    Tensor const& tensor = model.tensors.all()[index];
    if (tensor.declared || !chosen(index)) continue;
    if (model.plan.offload) {
      comm.main().download(segment.weights,
                           segment_of(tensor, index, segment.origin - tensor.origin, 0).weights,
                           static_cast<std::size_t>(segment.count * size_of(tensor.weight_type)));
    }
    step.refresh_master(segment);
  }
}

/// Puts a field together on every rank.
template <Backend B>
std::vector<float> read_tensor(ShardedModel<B> const& model, Step& step, std::size_t index,
                               Field field) {
  Tensor const& tensor = model.tensors.all()[index];
  if (tensor.options.frozen) refuse("'", tensor.name, "' is frozen, so it has no state");
  // Adding -0 changes no value, not even a zero of either sign.
  std::vector<float> values = host_floats(tensor.count, -0.0F);
  for (Segment const& segment : step.segments()) {
    if (static_cast<std::size_t>(segment.tensor) == index)
      read_field(step.memory(), step.slice(segment), field, values);
  }
  if (model.plan.shards_state()) model.comm.host_all_reduce(values);
  return values;
}

/// A hash of the masters of this rank's segments, which lie on `device`.
template <Element T, Backend Holder>
std::uint64_t master_checksum(Device<Holder> const& device, Step const& step) {
  std::vector<Segment> rows;
  bool const weights_count = !step.format().master_is_copy();
  for (Segment row : step.segments()) {
    if (row.master != nullptr && step.format().master == DType::f32) {
      void* const master = std::exchange(row.master, nullptr);
      if (weights_count) rows.push_back(row);
      row.weights = master;
      row.weight_type = DType::f32;
    }
    rows.push_back(row);
  }
  Results<Holder, ElementSummary> const summary(device);
  device.elementwise(CallTable(device, std::span(rows)).get(), Checksum<T>{}, summary.get());
  return fetch(device, summary.get()).checksum;
}

/// The statistics of this rank's part of a tensor's summed gradient, which lies on `device`.
template <Backend Holder>
GradRecord measure_sums(Device<Holder> const& device, Step const& step, std::size_t tensor) {
  std::vector<Segment> rows;
  for (Segment const& row : step.segments())
    if (static_cast<std::size_t>(row.tensor) == tensor) rows.push_back(row);
  Results<Holder, GradRecord> const record(device);
  device.template stats<float>(CallTable(device, std::span(rows)).get(), nullptr, record.get());
  return fetch(device, record.get());
}

template <Backend B, std::copyable Record>
void merge_over_ranks(ProcessGroup<B>& comm, std::span<Record> records) {
  std::vector<Record> const own(records.begin(), records.end());
  for (int root = 0; root < comm.world(); ++root) {
    std::vector<Record> theirs = own;
    comm.host_broadcast(std::span(theirs), root);
    for (std::size_t i = 0; root != comm.rank() && i < own.size(); ++i) records[i].merge(theirs[i]);
  }
}

}  // namespace keel::detail
