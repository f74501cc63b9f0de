#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <keel/core/detail/memory.hpp>
#include <keel/train/detail/step/groups.hpp>

namespace keel::detail {

/// The floats of scratch that a group's transform needs for a tensor. Refuses one it cannot take.
inline std::int64_t workspace_for(GroupSettings const& group, Tensor const& tensor) {
  try {
    std::int64_t const floats = group.workspace(group.bytes, tensor.shape);
    check_at_least("a rule's workspace()", floats, 0);
    return floats;
  } catch (std::invalid_argument const& error) {
    throw std::invalid_argument(concat(error.what(), " (for '", tensor.name, "')"));
  }
}

/// Who transforms which tensor, when, and through which buffers. It is the same on every rank.
///
/// In a round each rank owns at most one tensor. Rounds take the tensors from the costliest down,
/// so those of a round cost about the same and no rank waits long.
struct TransformPlan {
  struct Job {
    std::size_t tensor;
    int owner;
    /// This rank's part of it, with the directions in `sent`, or if it is whole here, in one array.
    PlannedTable<Segment> segments = {};
  };

  struct Round {
    std::vector<Job> jobs;
    /// For sharded state: the floats that each rank sends each other, and the copies between
    /// `received` and `whole`.
    std::int64_t stride = 0;
    PlannedTable<Transfer> gather = {};
    PlannedTable<Transfer> scatter = {};
  };

  std::vector<Round> rounds;
  float* whole = nullptr;  ///< The direction of the tensor that this rank owns.
  float* workspace = nullptr;
  float* sent = nullptr;  ///< By owner. Where state is not sharded, one tensor of another owner.
  float* received = nullptr;
  ElementSummary* faults = nullptr;

  TransformPlan() = default;

  [[gnu::cold]] TransformPlan(Arena& arena, Peers const& peers, GroupTable const& groups,
                              TensorList const& list, std::span<Segment const> segments) {
    deal(peers.world, groups, list);
    if (rounds.empty()) return;
    Pieces pieces(list.all().size());
    for (HeldPiece const& piece : peers.pieces) pieces[piece.tensor].push_back(piece);
    take_buffers(arena, peers, groups, list, pieces);

    std::vector<std::vector<Segment>> own(list.all().size());
    for (Segment const& row : segments) own[static_cast<std::size_t>(row.tensor)].push_back(row);
    for (Round& round : rounds) {
      for (Job& job : round.jobs) {
        float* const start = peers.sharded             ? at(sent, job.owner * round.stride)
                             : job.owner == peers.rank ? whole
                                                       : sent;
        for (std::int64_t place = 0; Segment & row : own[job.tensor])
          row.direction = at(start, std::exchange(place, place + row.count));
        job.segments = {arena, std::move(own[job.tensor])};
        if (peers.sharded && job.owner == peers.rank) plan_copies(arena, round, pieces[job.tensor]);
      }
    }
  }

  template <std::invocable<Job&> Visit>
  void for_each_job(Visit visit) {
    for (Round& round : rounds)
      for (Job& job : round.jobs) visit(job);
  }

  template <Memory M>
  void upload(M const& memory) {
    for_each_job([&](Job& job) { job.segments.upload(memory); });
    for (Round& round : rounds) {
      round.gather.upload(memory);
      round.scatter.upload(memory);
    }
  }

 private:
  using Pieces = std::vector<std::vector<HeldPiece>>;  ///< By tensor.

  /// An arena that only measures gives null.
  static float* at(float* array, std::int64_t index) {
    return array != nullptr ? array + index : nullptr;
  }

  /// In proportion to that of a product with its own transpose.
  static double cost(Tensor const& tensor) {
    std::int64_t const rows = tensor.shape.dims.empty() ? 1 : tensor.shape.dims[0];
    return static_cast<double>(tensor.count) *
           static_cast<double>(least(rows, tensor.count / rows));
  }

  void deal(int world, GroupTable const& groups, TensorList const& list) {
    std::multimap<double, std::size_t, std::greater<>> waiting;
    for (std::size_t i = 0; Tensor const& tensor : list.all()) {
      if (groups.of(i).transforms() && !tensor.options.frozen && tensor.count > 0)
        waiting.emplace(cost(tensor), i);
      ++i;
    }
    if (waiting.empty()) return;
    std::multimap<double, int> rested;  // Ranks by their work so far.
    for (int rank = 0; rank < world; ++rank) rested.emplace(0, rank);
    std::multimap<double, int> free;
    for (auto const& [work, tensor] : waiting) {
      if (free.empty()) {
        free.swap(rested);
        rounds.emplace_back();
      }
      auto const [done, rank] = *free.begin();
      free.erase(free.begin());
      rested.emplace(done + work, rank);
      rounds.back().jobs.push_back({tensor, rank});
    }
  }

  void take_buffers(Arena& arena, Peers const& peers, GroupTable const& groups,
                    TensorList const& list, Pieces const& pieces) {
    constexpr std::int64_t alignment = 64;
    std::int64_t owned = 0;
    std::int64_t scratch = 0;
    std::int64_t travelling = 0;
    for (Round& round : rounds) {
      for (Job const& job : round.jobs) {
        Tensor const& tensor = list.all()[job.tensor];
        std::int64_t const asked = workspace_for(groups.of(job.tensor), tensor);
        if (job.owner == peers.rank) {
          owned = greatest(owned, tensor.count);
          scratch = greatest(scratch, asked);
        } else if (!peers.sharded) {
          travelling = greatest(travelling, tensor.count);
        }
        std::map<int, std::int64_t> held;
        for (HeldPiece const& piece : pieces[job.tensor])
          round.stride = greatest(round.stride, held[piece.rank] += piece.count);
      }
      round.stride = ceil_div(round.stride, alignment) * alignment;
      travelling = greatest(travelling, peers.world * round.stride);
    }
    whole = arena.take<float>(owned);
    workspace = arena.take<float>(scratch);
    sent = arena.take<float>(travelling);
    received = arena.take<float>(peers.sharded ? travelling : 0);
    faults = arena.take<ElementSummary>();
  }

  void plan_copies(Arena& arena, Round& round, std::span<HeldPiece const> pieces) const {
    std::vector<Transfer> in;
    std::vector<Transfer> out;
    std::map<int, std::int64_t> placed;
    for (HeldPiece const& piece : pieces) {
      float* const part = at(received, piece.rank * round.stride + placed[piece.rank]);
      placed[piece.rank] += piece.count;
      in.push_back({{piece.count}, at(whole, piece.offset), part});
      out.push_back({{piece.count}, part, at(whole, piece.offset)});
    }
    round.gather = {arena, std::move(in)};
    round.scatter = {arena, std::move(out)};
  }
};

}  // namespace keel::detail
