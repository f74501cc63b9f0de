#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <keel/math/checksum.hpp>
#include <keel/ops/call.hpp>
#include <keel/train/shards.hpp>

// Whole tensors into and out of their shards. All of it is collective, and waits.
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

/// A tensor's values in its own format, saturating none: a weight that does not fit is refused.
template <Element T>
std::vector<std::byte> narrowed(Tensor const& tensor, std::span<float const> values) {
  std::vector<std::byte> bytes(values.size() *
                               static_cast<std::size_t>(size_of(tensor.weight_type)));
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (magnitude_bits(values[i]) > largest_bits(tensor.weight_type)) {
      refuse("'", tensor.name, "' starts with ", values[i], " at index ", i, ", which ",
             name_of(tensor.weight_type), " cannot hold");
    }
    if (tensor.weight_type == DType::f32) {
      store_element(reinterpret_cast<float*>(bytes.data()) + i, values[i]);
    } else {
      store_element(reinterpret_cast<T*>(bytes.data()) + i, values[i]);
    }
  }
  return bytes;
}

/// Writes this rank's part of a declared tensor: the weights that the model sees, and the masters.
template <Element T, Backend B, HoldsState Step>
void write_tensor(Shards<B> const& shards, Step& step, std::size_t index,
                  std::span<float const> values) {
  step.note_load();
  Tensor const& tensor = shards.tensors.all()[index];
  std::vector<std::byte> const weights = narrowed<T>(tensor, values);
  std::int64_t const size = size_of(tensor.weight_type);
  Strip const& strip = shards.layout.strips()[shards.layout.placement(index).strip];
  for (std::size_t b = strip.first_bucket; b < strip.end_bucket; ++b) {
    Bucket const& bucket = shards.layout.buckets()[b];
    for (Piece const& piece : shards.plan.stage < 3 ? bucket.pieces : shards.plan.held(bucket)) {
      if (piece.tensor != index) continue;
      shards.link.main().upload(shards.arrays.buckets[b].weights.at(piece.place),
                                weights.data() + piece.offset * size,
                                static_cast<std::size_t>(piece.count * size));
    }
  }
  for (Segment const& segment : step.segments()) {
    if (static_cast<std::size_t>(segment.tensor) != index) continue;
    std::int64_t const offset = segment.origin - tensor.origin;
    if (shards.plan.offload) {
      step.device().upload(segment.weights, weights.data() + offset * size,
                           static_cast<std::size_t>(segment.count * size));
    }
    if (segment.master == nullptr) continue;
    step.device().upload(segment.master, values.data() + offset,
                         static_cast<std::size_t>(segment.count) * 4);
  }
}

/// Gives every rank rank 0's borrowed weights, and sets their masters.
template <Backend B, HoldsState Step>
void adopt_borrowed(Shards<B> const& shards, Step& step) {
  Link<B>& link = shards.link;
  link.follow();
  for (Tensor const& tensor : shards.tensors.all()) {
    if (!tensor.declared && tensor.count > 0)
      link.broadcast(tensor.weights, tensor.weight_region().bytes(), 0);
  }
  link.join();
  for (Segment const& segment : step.segments()) {
    auto const index = static_cast<std::size_t>(segment.tensor);
    Tensor const& tensor = shards.tensors.all()[index];
    if (tensor.declared) continue;
    if (shards.plan.offload) {
      link.main().download(segment.weights,
                           segment_of(tensor, index, segment.origin - tensor.origin, 0).weights,
                           static_cast<std::size_t>(segment.count * size_of(tensor.weight_type)));
    }
    step.refresh_master(segment);
  }
}

/// Puts together on every rank the fp32 array that `array(segment)` names.
template <Backend B, HoldsState Step, std::invocable<Segment const&> Array>
std::vector<float> read_tensor(Shards<B> const& shards, Step& step, std::size_t index,
                               Array array) {
  Tensor const& tensor = shards.tensors.all()[index];
  if (tensor.options.frozen) refuse("'", tensor.name, "' is frozen, so it has no state");
  // Adding -0 changes no value, not even a zero of either sign.
  std::vector<float> values(static_cast<std::size_t>(tensor.count), -0.0F);
  for (Segment const& segment : step.segments()) {
    if (static_cast<std::size_t>(segment.tensor) != index) continue;
    step.device().download(values.data() + (segment.origin - tensor.origin), array(segment),
                           static_cast<std::size_t>(segment.count) * 4);
  }
  if (shards.plan.stage > 0) shards.link.host_all_reduce(values);
  return values;
}

template <Element T, Backend Holder>
std::uint64_t checksum(Device<Holder> const& device, std::vector<Segment> rows) {
  Results<Holder, Tally> const tally(device);
  device.elementwise(CallTable(device, std::span(rows)).get(), Checksum<T>{}, tally.get());
  return fetch(device, tally.get()).checksum;
}

template <Element T, Backend B, HoldsState Step>
std::uint64_t master_digest(Shards<B> const& shards, Step& step) {
  std::vector<Segment> rows(step.segments().begin(), step.segments().end());
  for (Segment& row : rows) {
    row.weights = precise_weights(row);
    row.weight_type = DType::f32;
  }
  std::uint64_t const own = checksum<T>(step.device(), std::move(rows));
  if (shards.plan.stage == 0) return own;
  std::uint64_t sum = 0;
  for (std::uint64_t const part : shards.link.host_all_gather(own)) sum += part;
  return sum;
}

}  // namespace detail
}  // namespace keel
