#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <keel/core/detail/step_record.hpp>
#include <keel/core/number.hpp>
#include <keel/train/detail/sharding/sharded_model.hpp>

namespace keel::detail {

/// One pass of each rank.
struct Round {
  std::int64_t batch;  ///< This rank's micro-batch, by its number in the update.
  bool first;
  bool last;
};

/// Carries each round's gradients to the accumulators of their owners, on the side queue.
template <Backend B, Element T>
class Reducer {
 public:
  Reducer(ShardedModel<B> const& model, StepRecord* record)
      : model_(model),
        comm_(model.comm),
        record_(record),
        sent_usage_(model.tensors.all().size()) {}

  /// A `weight` that is given by address must lie at `own_weight()`.
  void begin_round(Round const& round, Number weight) {
    first_batch_ = round.batch - plan().rank;
    first_ = round.first;
    last_ = round.last;
    if (weight.address == nullptr) {
      comm_.run([own = own_weight(), value = static_cast<float>(weight.value)](
                    Device<B> const& device) { device.store(own, value); });
    }
    if (plan().ordered()) comm_.all_gather(arrays().tokens, sizeof(float));
  }

  [[nodiscard]] float* own_weight() const { return arrays().tokens + plan().rank; }

  [[nodiscard]] std::int64_t own_batch() const { return first_batch_ + plan().rank; }

  /// The gradient buffer of a declared tensor. It is zero once its unit's mark has been awaited.
  [[nodiscard]] void* gradient(std::size_t tensor) const {
    auto const [strip, position] = model_.layout.placement(tensor);
    return lent(model_.layout.strips()[strip], position);
  }

  /// Reduces what the model has left in a unit's buffers, and clears them.
  void reduce(std::size_t unit) const {
    auto const phase = comm_.main().phase("keel reduce");
    comm_.follow();
    model_.for_each_bucket(
        unit, [&](Strip const& strip, Bucket const& bucket, BucketArrays const& own) {
          if (strip.frozen) return;
          if (strip.borrowed) {
            if (!plan().ordered()) clear_packed(bucket, strip.grad_type);
            model_.template repack<T>(own.user_grads, strip.grad_type, Move::pack);
            model_.template repack<T>(own.user_grads, strip.grad_type, Move::clear);
          } else {
            drop_unwanted(strip, bucket);
          }
          void const* const source = strip.borrowed ? arrays().packed : lent(strip, bucket.start);
          if (plan().sums_locally()) {
            sum_locally(bucket, own, source, strip.grad_type);
          } else {
            sum_at_owner(bucket, own, source, strip.grad_type);
          }
        });
    void* const buffer = arrays().lent_grads[ShardBuffers::buffer_of(unit)];
    auto const bytes = static_cast<std::size_t>(model_.layout.units()[unit].grad_bytes);
    comm_.run([=](Device<B> const& device) { device.zero(buffer, bytes); });
    comm_.mark(mark_of(Mark::root_grads, unit));
  }

  /// Follows the last round's pieces with which tensors had a gradient on any rank.
  void sum_usage(std::vector<float> const& used) {
    std::int64_t const bytes = std::ssize(used) * std::int64_t{sizeof(float)};
    if (used != sent_usage_) {
      sent_usage_ = used;
      comm_.main().store_bytes(arrays().own_usage, used.data(), static_cast<std::size_t>(bytes));
      comm_.follow();
    }
    comm_.copy(arrays().usage, arrays().own_usage, bytes);
    if (plan().world > 1) comm_.all_reduce(arrays().usage, std::ssize(used));
  }

  /// For when the back end may not have what was sent last.
  void forget_usage() { sent_usage_.clear(); }

 private:
  [[nodiscard]] ShardPlan const& plan() const { return model_.plan; }
  [[nodiscard]] ShardBuffers const& arrays() const { return model_.arrays; }

  [[nodiscard]] void* lent(Strip const& strip, std::int64_t position) const {
    return arrays().lent_grads[ShardBuffers::buffer_of(strip.unit)] + strip.grad_offset +
           position * size_of(strip.grad_type);
  }

  /// Zeroes what the model has written for tensors that take no part.
  void drop_unwanted(Strip const& strip, Bucket const& bucket) const {
    for (Piece const& piece : bucket.pieces) {
      if (model_.has_gradient[piece.tensor]) continue;
      comm_.run([data = lent(strip, bucket.start + piece.place),
                 bytes = static_cast<std::size_t>(piece.count * size_of(strip.grad_type))](
                    Device<B> const& device) { device.zero(data, bytes); });
    }
  }

  /// `weigh` reads a bucket's padding too, where what another bucket left would pass for a
  /// gradient.
  void clear_packed(Bucket const& bucket, DType type) const {
    auto const bytes = static_cast<std::size_t>(plan().world * bucket.shard_size * size_of(type));
    comm_.run(
        [packed = arrays().packed, bytes](Device<B> const& device) { device.zero(packed, bytes); });
  }

  /// to = (fresh ? 0 : to) + this rank's tokens * source, over a whole bucket.
  void weigh(float* to, bool fresh, Bucket const& bucket, void const* source, DType type) const {
    Segment row;
    row.count = plan().world * bucket.shard_size;
    row.grads = to;
    AddPieces<T> const op{to, fresh, source, type, 0, own_weight(), 1, own_batch()};
    comm_.run([table = table_of(row), op, notes = &record_->pieces](Device<B> const& device) {
      device.elementwise(table, op, notes);
    });
  }

  void sum_locally(Bucket const& bucket, BucketArrays const& own, void const* source,
                   DType type) const {
    auto* const sums = static_cast<float*>(own.sums.at(0));
    weigh(sums, first_, bucket, source, type);
    if (!last_) return;
    comm_.reduce_scatter(sums, bucket.shard_size);
    comm_.run([table = own.owned.table, record = &record_->grads](Device<B> const& device) {
      device.template stats<float>(table, nullptr, record);
    });
    if (!plan().shards_state()) comm_.all_gather(sums, 4 * bucket.shard_size);
  }

  void sum_at_owner(Bucket const& bucket, BucketArrays const& own, void const* source,
                    DType type) const {
    std::int64_t const mine = plan().rank * bucket.shard_size;
    auto* const sums = static_cast<float*>(own.device_sums.at(mine));
    AddPieces<T> op{sums,         first_,      source, type, bucket.shard_size, arrays().tokens,
                    plan().world, first_batch_};
    if (!plan().ordered()) {
      auto* const wide = static_cast<float*>(arrays().staging);
      weigh(wide, true, bucket, source, type);
      comm_.reduce_scatter(wide, bucket.shard_size);
      op = {sums, first_, wide + mine, DType::f32, 0, arrays().tokens + plan().world, 1};
    } else if (plan().world > 1) {
      comm_.all_to_all(source, arrays().staging, bucket.shard_size * size_of(type));
      op.pieces = arrays().staging;
    }

    if (plan().offload && !first_) comm_.copy(sums, own.sums.at(mine), 4 * bucket.shard_size);
    comm_.run([table = own.owned.table, op, record = last_ ? &record_->grads : nullptr,
               notes = plan().ordered() ? &record_->pieces : nullptr](Device<B> const& device) {
      record != nullptr ? device.write_and_measure(table, op, record, notes)
                        : device.elementwise(table, op, notes);
    });
    if (last_ && !plan().shards_state()) {
      comm_.all_gather(own.device_sums.data, 4 * bucket.shard_size);
      if (plan().offload) comm_.copy(own.sums.data, own.device_sums.data, own.sums.bytes());
    } else if (plan().offload) {
      comm_.copy(own.sums.at(mine), sums, 4 * bucket.shard_size);
    }
  }

  ShardedModel<B> const& model_;
  ProcessGroup<B>& comm_;
  StepRecord* record_;
  std::vector<float> sent_usage_;
  std::int64_t first_batch_ = 0;  ///< Of this round.
  bool first_ = true;
  bool last_ = true;
};

}  // namespace keel::detail
