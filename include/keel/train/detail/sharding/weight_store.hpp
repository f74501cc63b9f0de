#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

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
          for (Form const form : all_forms) {
            if (!strip.lends(form)) continue;
            comm_.all_gather(own.device[form].data, lent(strip, form).at(bucket.start),
                             own.device[form].bytes());
          }
        });
    comm_.mark(mark_of(Mark::root_weights, unit));
  }

  void await(std::size_t unit) const {
    if (model_.plan.shards_weights()) comm_.await(mark_of(Mark::root_weights, unit));
  }

  /// Valid once the tensor's unit has been fetched and awaited. Null for a form that it lacks.
  [[nodiscard]] void const* weights(std::size_t index, Form form) const {
    Tensor const& tensor = model_.tensors.all()[index];
    if (!tensor.declared && form == Form::weights) return tensor.weights;
    auto const [number, position] = model_.layout.placement(index);
    Strip const& strip = model_.layout.strips()[number];
    if (form == Form::weights && !strip.lends(form))
      refuse("'", tensor.name, "' is lent only as its fp8 copy; ask for fp8_weights");
    if (tensor.count == 0 || !strip.lends(form)) return nullptr;
    return (model_.plan.shards_weights() ? lent(strip, form) : model_.arrays.strips[number][form])
        .at(position);
  }

  /// Marks what has been gathered as out of date.
  void invalidate() { resident_.fill(none); }

  void distribute_all(std::span<Form const> forms = all_forms) const {
    auto const phase = comm_.main().phase("keel gather");
    comm_.follow();
    for (std::size_t b = 0; b < model_.layout.buckets().size(); ++b) distribute(b, forms);
    comm_.join();
  }

  /// Queues all that must follow the update of a bucket.
  void distribute(std::size_t number, std::span<Form const> forms = all_forms) const {
    Strip const& strip = model_.layout.strips()[model_.layout.buckets()[number].strip];
    for (Form const form : forms) {
      if (!strip.frozen && strip.lends(form)) distribute(number, strip, form);
    }
  }

 private:
  static constexpr std::size_t none = SIZE_MAX;

  void distribute(std::size_t number, Strip const& strip, Form form) const {
    ShardPlan const& plan = model_.plan;
    BucketArrays const& own = model_.arrays.buckets[number];
    bool const gathers = plan.shards_state() && !plan.shards_weights() && plan.world > 1;
    if (!gathers && !plan.offload) return;

    bool const users = strip.borrowed && form == Form::weights;
    BucketView const target{
        users ? static_cast<std::byte*>(model_.arrays.packed) : own.device[form].data,
        strip.block_bytes(form), own.device[form].first,
        model_.layout.buckets()[number].shard_size};
    if (plan.offload) {
      comm_.copy(target.at(own.host[form].first), own.host[form].data, own.host[form].bytes());
    } else if (users) {
      model_.template repack<T>(own.user_weights, strip.weight_type, Move::pack);
    }
    if (gathers) comm_.all_gather(target.data, target.bytes());
    if (users) model_.template repack<T>(own.user_weights, strip.weight_type, Move::unpack);
  }

  [[nodiscard]] BucketView lent(Strip const& strip, Form form) const {
    return {model_.arrays.lent_weights[ShardBuffers::buffer_of(strip.unit)] + strip.offsets[form],
            strip.block_bytes(form)};
  }

  ShardedModel<B> const& model_;
  ProcessGroup<B>& comm_;
  std::array<std::size_t, 3> resident_{none, none, none};
};

}  // namespace keel::detail
