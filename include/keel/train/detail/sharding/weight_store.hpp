#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <keel/train/detail/sharding/sharded_model.hpp>

namespace keel::detail {

/// Brings weights from their owners to the model: after each update, or if they are sharded, unit
/// by unit.
template <Backend B, Element T>
class WeightStore {
 public:
  explicit WeightStore(ShardedModel<B> const& model) : model_(model), comm_(model.comm) {}

  /// Starts to gather a unit, unless its buffer still holds it.
  void fetch(std::size_t unit) {
    std::size_t& resident = resident_[ShardBuffers::buffer_of(unit)];
    if (!model_.plan.shards_weights() || resident == unit) return;
    resident = unit;
    auto const phase = comm_.main().phase("keel gather");
    comm_.follow();
    model_.for_each_bucket(
        unit, [&](Strip const& strip, Bucket const& bucket, BucketArrays const& own) {
          comm_.all_gather(own.weights.data, lent(strip, bucket.start), own.weights.bytes());
        });
    comm_.mark(mark_of(Mark::root_weights, unit));
  }

  void await(std::size_t unit) const {
    if (model_.plan.shards_weights()) comm_.await(mark_of(Mark::root_weights, unit));
  }

  /// Valid once the tensor's unit has been fetched and awaited.
  [[nodiscard]] void const* weights(std::size_t index) const {
    Tensor const& tensor = model_.tensors.all()[index];
    if (!tensor.declared || tensor.count == 0) return tensor.weights;
    auto const [strip, position] = model_.layout.placement(index);
    if (model_.plan.shards_weights()) return lent(model_.layout.strips()[strip], position);
    return BucketView{model_.arrays.strip_weights[strip], tensor.weight_type}.at(position);
  }

  /// Marks what has been gathered as out of date.
  void invalidate() { resident_.fill(none); }

  void distribute_all() const {
    auto const phase = comm_.main().phase("keel gather");
    comm_.follow();
    for (std::size_t b = 0; b < model_.layout.buckets().size(); ++b) distribute(b);
    comm_.join();
  }

  /// Queues all that must follow the update of a bucket.
  void distribute(std::size_t number) const {
    ShardPlan const& plan = model_.plan;
    Bucket const& bucket = model_.layout.buckets()[number];
    Strip const& strip = model_.layout.strips()[bucket.strip];
    BucketArrays const& own = model_.arrays.buckets[number];
    bool const gathers = plan.shards_state() && !plan.shards_weights() && plan.world > 1;
    if (strip.frozen || !(gathers || plan.offload)) return;

    BucketView target = own.weights;
    if (strip.borrowed) target = {static_cast<std::byte*>(model_.arrays.packed), strip.weight_type};
    if (plan.offload) {
      comm_.copy(target.at(own.host_weights.first), own.host_weights.data,
                 own.host_weights.bytes());
    } else if (strip.borrowed) {
      model_.template repack<T>(own.user_weights, strip.weight_type, Move::pack);
    }
    if (gathers) comm_.all_gather(target.data, bucket.shard_size * size_of(strip.weight_type));
    if (strip.borrowed)
      model_.template repack<T>(own.user_weights, strip.weight_type, Move::unpack);
  }

 private:
  static constexpr std::size_t none = SIZE_MAX;

  [[nodiscard]] void* lent(Strip const& strip, std::int64_t position) const {
    return model_.arrays.lent_weights[ShardBuffers::buffer_of(strip.unit)] + strip.weight_offset +
           position * size_of(strip.weight_type);
  }

  ShardedModel<B> const& model_;
  ProcessGroup<B>& comm_;
  std::array<std::size_t, 3> resident_{none, none, none};
};

}  // namespace keel::detail
