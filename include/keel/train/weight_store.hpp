#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <keel/train/shards.hpp>

namespace keel::detail {

/// Brings weights from their owners to the model: after each update, or under stage 3 unit by unit.
template <Backend B, Element T>
class WeightStore {
 public:
  explicit WeightStore(Shards<B> const& shards) : shards_(shards), link_(shards.link) {}

  /// Starts to gather a unit, unless its buffer still holds it.
  void fetch(std::size_t unit) {
    std::size_t& resident = resident_[ShardArrays::buffer_of(unit)];
    if (shards_.plan.stage < 3 || resident == unit) return;
    resident = unit;
    auto const phase = link_.main().phase("keel gather");
    link_.follow();
    shards_.for_each_bucket(
        unit, [&](Strip const& strip, Bucket const& bucket, BucketArrays const& own) {
          link_.all_gather(own.weights.data, lent(strip, bucket.start), own.weights.bytes());
        });
    link_.mark(mark_of(Mark::root_weights, unit));
  }

  void await(std::size_t unit) const {
    if (shards_.plan.stage == 3) link_.await(mark_of(Mark::root_weights, unit));
  }

  /// Valid once the tensor's unit has been fetched and awaited.
  [[nodiscard]] void const* weights(std::size_t index) const {
    Tensor const& tensor = shards_.tensors.all()[index];
    if (!tensor.declared || tensor.count == 0) return tensor.weights;
    auto const [strip, position] = shards_.layout.placement(index);
    if (shards_.plan.stage == 3) return lent(shards_.layout.strips()[strip], position);
    return BucketView{shards_.arrays.strip_weights[strip], tensor.weight_type}.at(position);
  }

  /// Marks what has been gathered as out of date.
  void forget() { resident_.fill(none); }

  void publish_all() const {
    auto const phase = link_.main().phase("keel gather");
    link_.follow();
    for (std::size_t b = 0; b < shards_.layout.buckets().size(); ++b) publish(b);
    link_.join();
  }

  /// Queues all that must follow the update of a bucket.
  void publish(std::size_t number) const {
    ShardPlan const& plan = shards_.plan;
    Bucket const& bucket = shards_.layout.buckets()[number];
    Strip const& strip = shards_.layout.strips()[bucket.strip];
    BucketArrays const& own = shards_.arrays.buckets[number];
    bool const gathers = (plan.stage == 1 || plan.stage == 2) && plan.world > 1;
    if (strip.frozen || !(gathers || plan.offload)) return;

    BucketView target = own.weights;
    if (strip.borrowed)
      target = {static_cast<std::byte*>(shards_.arrays.packed), strip.weight_type};
    if (plan.offload) {
      link_.copy(target.at(own.host_weights.first), own.host_weights.data,
                 own.host_weights.bytes());
    } else if (strip.borrowed) {
      shards_.template repack<T>(own.user_weights, strip.weight_type, Move::pack);
    }
    if (gathers) link_.all_gather(target.data, bucket.slice * size_of(strip.weight_type));
    if (strip.borrowed)
      shards_.template repack<T>(own.user_weights, strip.weight_type, Move::unpack);
  }

 private:
  static constexpr std::size_t none = SIZE_MAX;

  [[nodiscard]] void* lent(Strip const& strip, std::int64_t position) const {
    return shards_.arrays.lent_weights[ShardArrays::buffer_of(strip.unit)] + strip.weight_offset +
           position * size_of(strip.weight_type);
  }

  Shards<B> const& shards_;
  Link<B>& link_;
  std::array<std::size_t, 3> resident_{none, none, none};
};

}  // namespace keel::detail
