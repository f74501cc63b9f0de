#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <keel/math/detail/step/reduce.hpp>
#include <keel/math/detail/step/repack.hpp>
#include <keel/policy/sharding.hpp>
#include <keel/train/detail/sharding/layout.hpp>
#include <keel/train/detail/step/step_layout.hpp>

namespace keel::detail {

/// What a strategy comes to on one rank.
struct ShardPlan : Sharding {
  int world;
  int rank;

  // All that the stage decides.
  [[nodiscard]] bool shards_state() const { return stage >= 1; }
  [[nodiscard]] bool shards_gradients() const { return stage >= 2; }
  [[nodiscard]] bool shards_weights() const { return stage >= 3; }

  /// One rank adds its micro-batches in order whichever reduction is asked for.
  [[nodiscard]] bool ordered() const { return reduction == Reduction::ordered || world == 1; }

  /// Whether a rank sums all its own gradients, so that ranks meet only once an update.
  [[nodiscard]] bool sums_locally() const { return !ordered() && !shards_gradients() && !offload; }

  /// The pieces whose state this rank holds.
  [[nodiscard]] std::vector<Piece> held(Bucket const& bucket) const {
    return shards_state() ? ShardLayout::owned(bucket, rank) : bucket.pieces;
  }

  /// The pieces whose declared weights this rank keeps between passes.
  [[nodiscard]] std::vector<Piece> resident(Bucket const& bucket) const {
    return shards_weights() ? held(bucket) : bucket.pieces;
  }
};

/// A bucket's array, or only this rank's slice of it.
struct BucketView {
  std::byte* data = nullptr;
  std::int64_t block_bytes = 0;  ///< What a block of elements takes.
  std::int64_t first = 0;        ///< The place in the bucket of the element at `data`.
  std::int64_t count = 0;

  [[nodiscard]] void* at(std::int64_t place) const {
    return data != nullptr ? data + (place - first) * block_bytes / block_size : nullptr;
  }
  [[nodiscard]] std::int64_t bytes() const { return count * block_bytes / block_size; }
};

struct BucketArrays {
  /// Whole, unless weights are sharded or the model does not read that form. Borrowed weights are
  /// not here.
  ByForm<BucketView> device;
  ByForm<BucketView> host;  ///< Under offload, what the host's update writes.
  BucketView sums;          ///< The fp32 accumulator; on the host under offload.
  BucketView device_sums;  ///< Where kernels add to it: the same, but under offload a staging copy.
  PlannedTable<Segment> owned;  ///< The slice's pieces of `device_sums`. Padding is in no row.
  PlannedTable<BorrowedRow> user_weights;
  PlannedTable<BorrowedRow> user_grads;
};

/// Where an engine's arrays lie, other than the optimizer's state. Given arenas with no base it
/// only measures, so the estimate of an engine's memory is the code that lays it out.
struct ShardBuffers {
  std::vector<BucketArrays> buckets;
  std::vector<ByForm<BucketView>> strips;    ///< Their buckets' `device` arrays, end to end.
  std::array<std::byte*, 3> lent_grads{};    ///< For the root, even units and odd units.
  std::array<std::byte*, 3> lent_weights{};  ///< The same, if weights are sharded.
  void* staging = nullptr;                   ///< A bucket as it is received or widened.
  void* packed = nullptr;                    ///< A bucket of borrowed tensors.
  float* tokens = nullptr;                   ///< Each rank's in this round, and then a 1.
  float* own_usage = nullptr;                ///< By tensor: 1 if this rank gave it a gradient.
  float* usage = nullptr;
  float* loss_scale = nullptr;    ///< Under offload, the copy that kernels read.
  TensorScale* scales = nullptr;  ///< The same for the delayed scales.
  CastCounts* counts = nullptr;   ///< Under offload, all ranks' counts on their way to the host.
  /// The weights that every rank holds, if they are to be compared.
  PlannedTable<Segment> replica;

  ShardBuffers(Arena& device, Arena& host, TensorList const& tensors, ShardLayout const& layout,
               ShardPlan const& plan)
      : buckets(layout.buckets().size()) {
    for (Tensor const& tensor : tensors.all()) {
      if (tensor.declared || !plan.shards_gradients()) continue;
      refuse("'", tensor.name, "' is borrowed, but stage ", plan.stage,
             " has to hold every tensor itself: use Parameters::declare, or Replicated or Zero1");
    }
    std::byte* const sum_staging = take_shared(device, layout, plan);
    tokens = device.take<float>(plan.world + 1);
    loss_scale = device.take<float>();
    scales = device.take<TensorScale>(plan.offload ? tensors.scales() : 0);
    counts = device.take<CastCounts>(plan.offload ? tensors.scales() : 0);
    own_usage = device.take<float>(std::ssize(tensors.all()));
    usage = device.take<float>(std::ssize(tensors.all()));
    for (Strip const& strip : layout.strips()) take_strip(device, host, strip, layout, plan);
    for (std::size_t b = 0; b < buckets.size(); ++b) {
      Bucket const& bucket = layout.buckets()[b];
      if (layout.strips()[bucket.strip].frozen) continue;
      buckets[b].device_sums = buckets[b].sums;
      if (plan.offload) buckets[b].device_sums.data = sum_staging;
      take_tables(device, buckets[b], bucket, tensors, plan);
    }
    if (plan.digest_every > 0 && !plan.shards_weights()) take_replica(device, tensors, layout);
  }

  static std::size_t buffer_of(std::size_t unit) { return unit == 0 ? 0 : 1 + unit % 2; }

  /// The segments that this rank updates, bucket by bucket.
  [[nodiscard]] std::vector<Segment> segments(TensorList const& tensors, ShardLayout const& layout,
                                              ShardPlan const& plan) const {
    return held_segments(tensors, layout, plan, plan.offload);
  }

  /// The same, but with the device's weights under offload too, where it has them.
  [[nodiscard]] std::vector<Segment> device_weights(TensorList const& tensors,
                                                    ShardLayout const& layout,
                                                    ShardPlan const& plan) const {
    return held_segments(tensors, layout, plan, false);
  }

 private:
  [[nodiscard]] std::vector<Segment> held_segments(TensorList const& tensors,
                                                   ShardLayout const& layout, ShardPlan const& plan,
                                                   bool on_host) const {
    std::vector<Segment> list;
    for (std::size_t b = 0; b < buckets.size(); ++b) {
      Strip const& strip = layout.strips()[layout.buckets()[b].strip];
      ByForm<BucketView> const& forms = on_host ? buckets[b].host : buckets[b].device;
      if (strip.frozen || (plan.offload && !on_host && !strip.lends(Form::weights))) continue;
      for (Piece const& piece : plan.held(layout.buckets()[b])) {
        Segment& segment = list.emplace_back(sum_segment(tensors, piece, buckets[b].sums));
        if (on_host || !strip.borrowed) segment.weights = forms[Form::weights].at(piece.place);
        segment.copy.codes = static_cast<std::uint8_t*>(forms[Form::fp8_codes].at(piece.place));
        segment.copy.block_scales =
            static_cast<std::uint8_t*>(forms[Form::block_scales].at(piece.place));
      }
    }
    return list;
  }

  static Segment sum_segment(TensorList const& tensors, Piece piece, BucketView sums) {
    Segment segment =
        segment_of(tensors.all()[piece.tensor], piece.tensor, piece.offset, piece.count);
    segment.grads = sums.at(piece.place);
    segment.grad_type = DType::f32;
    return segment;
  }

  /// Takes the buffers that units and buckets use in turn, and returns the staging copy of the
  /// sums.
  std::byte* take_shared(Arena& device, ShardLayout const& layout, ShardPlan const& plan) {
    std::array<std::int64_t, 3> grad_bytes{};
    std::array<std::int64_t, 3> weight_bytes{};
    for (std::size_t unit = 0; unit < layout.units().size(); ++unit) {
      std::size_t const i = buffer_of(unit);
      grad_bytes[i] = greatest(grad_bytes[i], layout.units()[unit].grad_bytes);
      if (plan.shards_weights())
        weight_bytes[i] = greatest(weight_bytes[i], layout.units()[unit].weight_bytes);
    }
    for (std::size_t i = 0; i < lent_grads.size(); ++i) {
      lent_grads[i] = device.take<std::byte>(grad_bytes[i]);
      lent_weights[i] = device.take<std::byte>(weight_bytes[i]);
    }

    std::int64_t staging_bytes = 0;
    std::int64_t packed_bytes = 0;
    std::int64_t sum_bytes = 0;
    for (Bucket const& bucket : layout.buckets()) {
      Strip const& strip = layout.strips()[bucket.strip];
      if (strip.frozen) continue;
      std::int64_t const whole = plan.world * bucket.shard_size;
      std::int64_t const grad_size = size_of(strip.grad_type);
      staging_bytes = greatest(staging_bytes, whole * (plan.ordered() ? grad_size : 4));
      if (strip.borrowed) {
        packed_bytes =
            greatest(packed_bytes, whole * greatest(grad_size, size_of(strip.weight_type)));
      }
      sum_bytes = greatest(sum_bytes, 4 * (plan.shards_state() ? bucket.shard_size : whole));
    }
    if (plan.world > 1 && !plan.sums_locally()) staging = device.take_bytes(staging_bytes);
    packed = device.take_bytes(packed_bytes);
    return device.take<std::byte>(plan.offload ? sum_bytes : 0);
  }

  void take_strip(Arena& device, Arena& host, Strip const& strip, ShardLayout const& layout,
                  ShardPlan const& plan) {
    auto const take = [&](Arena& arena, std::int64_t block_bytes, bool whole, auto view_in) {
      std::int64_t const parts = whole ? 1 : plan.world;
      BucketView const all{arena.take<std::byte>(strip.size / parts * block_bytes / block_size),
                           block_bytes};
      for (std::size_t b = strip.first_bucket; b < strip.end_bucket; ++b) {
        Bucket const& bucket = layout.buckets()[b];
        *view_in(buckets[b]) = {static_cast<std::byte*>(all.at(bucket.start / parts)), block_bytes,
                                whole ? 0 : plan.rank * bucket.shard_size,
                                plan.world * bucket.shard_size / parts};
      }
      return all;
    };
    ByForm<BucketView>& joined = strips.emplace_back();
    for (Form const form : all_forms) {
      bool const lent = strip.lends(form);
      if ((form == Form::weights && strip.borrowed) || (plan.offload && !lent)) continue;
      joined[form] = take(device, strip.block_bytes(form),
                          lent ? !plan.shards_weights() : !plan.shards_state(),
                          [&](BucketArrays& arrays) { return &arrays.device[form]; });
    }
    if (strip.frozen) return;
    take(plan.offload ? host : device, block_size * size_of(DType::f32),
         !plan.shards_state() || plan.sums_locally(),
         [](BucketArrays& arrays) { return &arrays.sums; });
    if (!plan.offload) return;
    for (Form const form : all_forms) {
      take(host, strip.block_bytes(form), !plan.shards_state(),
           [&](BucketArrays& arrays) { return &arrays.host[form]; });
    }
  }

  static void take_tables(Arena& device, BucketArrays& arrays, Bucket const& bucket,
                          TensorList const& tensors, ShardPlan const& plan) {
    std::vector<Segment> owned;
    for (Piece const& piece : ShardLayout::owned(bucket, plan.rank)) {
      owned.push_back(sum_segment(tensors, piece, arrays.device_sums));
    }
    arrays.owned = {device, std::move(owned)};

    std::vector<BorrowedRow> weights;
    std::vector<BorrowedRow> grads;
    for (Piece const& piece : bucket.pieces) {
      Tensor const& tensor = tensors.all()[piece.tensor];
      if (tensor.declared) continue;
      Segment const users = segment_of(tensor, piece.tensor, piece.offset, piece.count);
      weights.push_back({{piece.count}, users.weights, piece.place});
      grads.push_back({{piece.count}, users.grads, piece.place});
    }
    arrays.user_weights = {device, std::move(weights)};
    arrays.user_grads = {device, std::move(grads)};
  }

  void take_replica(Arena& device, TensorList const& tensors, ShardLayout const& layout) {
    std::vector<Segment> rows;
    for (std::size_t i = 0; Tensor const& tensor : tensors.all()) {
      Segment& row = rows.emplace_back(segment_of(tensor, i, 0, tensor.count));
      auto const [strip, position] = layout.placement(i++);
      if (layout.strips()[strip].lends(Form::weights)) {
        if (tensor.declared) row.weights = strips[strip][Form::weights].at(position);
      } else {  // Four codes count as one weight. Those past the end are the padding's zeros.
        row.weights = strips[strip][Form::fp8_codes].at(position);
        row.weight_type = DType::f32;
        row.count = ceil_div(row.count, 4);
      }
    }
    replica = {device, std::move(rows)};
  }
};

}  // namespace keel::detail
