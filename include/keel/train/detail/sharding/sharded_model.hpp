#pragma once

#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include <keel/comm/detail/process_group.hpp>
#include <keel/train/detail/sharding/buffers.hpp>

namespace keel::detail {

/// One rank's part of a model: the layout, and the memory that holds it.
template <Backend B>
struct ShardedModel {
  ProcessGroup<B>& comm;
  TensorList tensors;
  ShardPlan plan;
  ShardLayout layout;
  std::pair<std::size_t, std::size_t> bytes;
  Buffer<B> device_memory;
  Buffer<B> host_memory;
  ShardBuffers arrays;
  std::vector<bool> has_gradient;  ///< By tensor. What the model leaves for the others counts as 0.

  ShardedModel(ProcessGroup<B>& group, TensorList list, Sharding sharding)
      : comm(group),
        tensors(std::move(list)),
        plan{sharding, comm.world(), comm.rank()},
        layout(tensors, plan.world, plan.bucket_elements),
        bytes(measure()),
        device_memory(comm.main(), bytes.first, Lifetime::state),
        host_memory(comm.main(), bytes.second, Lifetime::pinned),
        arrays(lay_out()),
        has_gradient(tensors.all().size(), true) {
    Device<B> const& device = comm.main();
    device.zero(device_memory.data(), device_memory.bytes());
    if (host_memory.bytes() > 0) std::memset(host_memory.data(), 0, host_memory.bytes());
    device.store(arrays.tokens + plan.world, 1.0F);
    upload_tables();
  }

  /// Takes a list that differs only in its addresses. Every array stays where it is.
  void rebind(TensorList const& moved) {
    tensors = moved;
    arrays = lay_out();
    upload_tables();
  }

  void set_has_gradient(std::size_t tensor, bool present) {
    if (has_gradient[tensor] == present) return;
    has_gradient[tensor] = present;
    if (tensors.all()[tensor].declared) return;
    comm.join();  // Side work may still read the old tables.
    arrays = lay_out();
    upload_tables();
  }

  /// Calls `visit(strip, bucket, arrays)` for each bucket of a unit.
  template <std::invocable<Strip const&, Bucket const&, BucketArrays const&> Visit>
  void for_each_bucket(std::size_t unit, Visit visit) const {
    for (std::size_t const number : layout.units()[unit].strips) {
      Strip const& strip = layout.strips()[number];
      for (std::size_t b = strip.first_bucket; b < strip.end_bucket; ++b) {
        visit(strip, layout.buckets()[b], arrays.buckets[b]);
      }
    }
  }

  /// Queues a move between the user's arrays and `arrays.packed`.
  template <Element T>
  void repack(PlannedTable<BorrowedRow> const& rows, DType type, Move move) const {
    comm.run([table = rows.table, op = Repack<T>{arrays.packed, type, move}](
                 Device<B> const& device) { device.elementwise(table, op, nullptr); });
  }

 private:
  void upload_tables() {
    arrays.replica.upload(comm.main());
    for (std::size_t b = 0; BucketArrays & bucket : arrays.buckets) {
      std::vector<Piece> const& pieces = layout.buckets()[b++].pieces;
      for (std::size_t i = 0; BorrowedRow & row : bucket.user_grads.rows)
        if (!has_gradient[pieces[i++].tensor]) row.users = nullptr;
      bucket.owned.upload(comm.main());
      bucket.user_weights.upload(comm.main());
      bucket.user_grads.upload(comm.main());
    }
  }

  [[nodiscard]] std::pair<std::size_t, std::size_t> measure() const {
    Arena device;
    Arena host;
    static_cast<void>(ShardBuffers(device, host, tensors, layout, plan));
    return {device.used(), host.used()};
  }

  [[nodiscard]] ShardBuffers lay_out() const {
    Arena device(device_memory.data());
    Arena host(host_memory.data());
    return {device, host, tensors, layout, plan};
  }
};

/// The mark that guards the buffer lent to a unit, given the root's mark of the same kind.
inline Mark mark_of(Mark root, std::size_t unit) {
  return static_cast<Mark>(static_cast<std::size_t>(root) + ShardBuffers::buffer_of(unit));
}

}  // namespace keel::detail
