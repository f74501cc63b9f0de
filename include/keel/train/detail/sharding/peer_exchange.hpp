#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <keel/train/detail/sharding/sharded_model.hpp>
#include <keel/train/detail/step/parts.hpp>

// What an engine's ranks are to the tensor pass.
namespace keel::detail {

inline Peers peers_of(ShardLayout const& layout, ShardPlan const& plan, bool with_pieces) {
  Peers peers{plan.rank, plan.world, plan.shards_state() && plan.world > 1};
  if (!peers.sharded || !with_pieces) return peers;
  for (Bucket const& bucket : layout.buckets()) {
    for (int rank = 0; rank < plan.world; ++rank) {
      for (Piece const& piece : ShardLayout::owned(bucket, rank))
        peers.pieces.push_back({rank, piece.tensor, piece.offset, piece.count});
    }
  }
  return peers;
}

/// Each collective lies in the main queue's order, since the next kernel needs its result.
template <Backend B>
class EngineExchange final : public PeerExchange {
 public:
  explicit EngineExchange(ShardedModel<B> const& model)
      : comm_(model.comm), offloaded_(model.plan.offload) {}

  void all_reduce(float* values, std::int64_t count) const override {
    if (offloaded_) return comm_.host_all_reduce({values, static_cast<std::size_t>(count)});
    comm_.follow();
    comm_.all_reduce(values, count);
    comm_.join();
  }

  void all_to_all(float const* from, float* to, std::int64_t count_each) const override {
    comm_.follow();
    comm_.all_to_all(from, to, count_each * size_of(DType::f32));
    comm_.join();
  }

  void broadcast(float* values, std::int64_t count, int root) const override {
    comm_.follow();
    comm_.broadcast(values, count * size_of(DType::f32), root);
    comm_.join();
  }

 private:
  ProcessGroup<B>& comm_;
  bool offloaded_;
};

}  // namespace keel::detail
