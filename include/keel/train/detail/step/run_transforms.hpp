#pragma once

#include <cstddef>

#include <keel/train/detail/step/parts.hpp>

namespace keel::detail {

/// Brings the directions of a round's tensors to their owners and back, and updates those tensors.
struct TransformRunner {
  StepParts const& parts;
  StepLayout const& layout;
  Peers const& peers;
  GroupTable const& groups;
  TensorList const& tensors;

  void run(TransformPlan::Round const& round) const {
    peers.sharded ? run_sharded(round) : run_replicated(round);
  }

 private:
  using Job = TransformPlan::Job;

  void run_sharded(TransformPlan::Round const& round) const {
    TransformPlan const& plan = layout.transforms;
    for (Job const& job : round.jobs) write_directions(job);
    parts.peers->all_to_all(plan.sent, plan.received, round.stride);
    for (Job const& job : round.jobs) {
      if (job.owner != peers.rank) continue;
      transformer(job).copy(round.gather.table);
      transform(job);
      transformer(job).copy(round.scatter.table);
    }
    parts.peers->all_to_all(plan.received, plan.sent, round.stride);
    for (Job const& job : round.jobs) update(job);
  }

  void run_replicated(TransformPlan::Round const& round) const {
    for (Job const& job : round.jobs) {
      if (job.owner != peers.rank) continue;
      write_directions(job);
      transform(job);
    }
    for (Job const& job : round.jobs) {
      if (peers.world > 1) {
        parts.peers->broadcast(job.segments.rows.front().direction, job.segments.table.elements,
                               job.owner);
      }
      update(job);
    }
  }

  [[nodiscard]] std::size_t rule(Job const& job) const {
    return static_cast<std::size_t>(groups.of(job.tensor).rule);
  }
  [[nodiscard]] Transformer const& transformer(Job const& job) const {
    return *parts.transformers.at(groups.of(job.tensor).rule);
  }
  [[nodiscard]] void const* coefficients(Job const& job) const {
    return layout.rules[rule(job)].arrays.coefficients;
  }

  void write_directions(Job const& job) const {
    transformer(job).write_directions(layout, job.segments.table, coefficients(job));
  }
  void transform(Job const& job) const {
    transformer(job).transform(layout, groups.of(job.tensor), job.tensor,
                               tensors.all()[job.tensor]);
  }
  void update(Job const& job) const {
    parts.updaters[rule(job)]->update(layout, job.segments.table, coefficients(job));
  }
};

}  // namespace keel::detail
