#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include <keel/policy/detail/decide_shared.hpp>
#include <keel/train/detail/step/step_layout.hpp>

// What a `Step` is made of. Only these parts know a back end, an element type or a policy. Their
// calls enqueue, unless they say otherwise.
namespace keel::detail {

class StepPart {
 public:
  StepPart() = default;
  StepPart(StepPart const&) = delete;
  StepPart& operator=(StepPart const&) = delete;
  virtual ~StepPart() = default;
};

/// The memory that holds the state.
class StateMemory : public StepPart {
 public:
  /// Called once. The bytes are zero, and live as long as this part.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void upload(void* to, void const* from, std::size_t bytes) const = 0;
  /// Waits.
  virtual void download(void* to, void const* from, std::size_t bytes) const = 0;
  /// An upload of a few bytes that never blocks, and that a graph can capture.
  virtual void store(void* to, void const* from, std::size_t bytes) const = 0;
};

class Statistics : public StepPart {
 public:
  virtual void measure(StepLayout const& layout, GradRecord* record) const = 0;
};

/// Reaches the verdict, and prepares every tensor's coefficients.
class Decider : public StepPart {
 public:
  /// `facts` are given exactly if ranks share the verdict.
  virtual void decide(StepLayout const& layout, std::int64_t tensors, Number loss,
                      SharedFacts const* facts) const = 0;
};

/// Updates the tensors of one type of rule.
class Updater : public StepPart {
 public:
  virtual void update(StepLayout const& layout, Table<Segment> const& table,
                      void const* coefficients) const = 0;
};

/// The collectives of the tensor pass, on the memory that holds the state.
class PeerExchange : public StepPart {
 public:
  virtual void all_reduce(float* values, std::int64_t count) const = 0;
  virtual void all_to_all(float const* from, float* to, std::int64_t count_each) const = 0;
  virtual void broadcast(float* values, std::int64_t count, int root) const = 0;
};

/// Gives one type of rule its tensors' norms.
class Adapter : public StepPart {
 public:
  /// `shards` is given if other ranks hold parts of the tensors.
  virtual void adapt(StepLayout const& layout, int rule, std::int64_t tensors,
                     PeerExchange const* shards) const = 0;
};

/// Runs one type of rule's `transform`.
class Transformer : public StepPart {
 public:
  virtual void write_directions(StepLayout const& layout, Table<Segment> const& table,
                                void const* coefficients) const = 0;
  virtual void copy(Table<Transfer> const& table) const = 0;
  /// Leaves all of the result finite, or none.
  virtual void transform(StepLayout const& layout, GroupSettings const& group, std::size_t index,
                         Tensor const& tensor) const = 0;
};

/// Sets averages from their weights, unless the run has made an update.
class AverageStarter : public StepPart {
 public:
  virtual void start(StepLayout const& layout, Table<Segment> const& table) const = 0;
};

/// Sets masters from their weights.
class MasterWriter : public StepPart {
 public:
  virtual void refresh(Table<Segment> const& table, bool only_edited) const = 0;
};

/// Does what `Fp8` adds to a step, besides the update's share.
class ScaleKeeper : public StepPart {
 public:
  virtual void run(ReviewCasts const& task) const = 0;
  virtual void run(AdvanceScales const& task, std::int32_t scales) const = 0;
  virtual void write_copies(StepLayout const& layout) const = 0;
};

/// Owns one of each, and an `Updater` for each type of rule.
struct StepParts {
  StateMemory* memory = nullptr;
  Statistics const* statistics = nullptr;  ///< Null where they come with the gradients' sums.
  Decider const* decider = nullptr;
  MasterWriter const* masters = nullptr;     ///< Null where there are none.
  ScaleKeeper const* scales = nullptr;       ///< Null without `Fp8`.
  AverageStarter const* averages = nullptr;  ///< Null without `WeightAverage`.
  PeerExchange const* peers = nullptr;       ///< Null where no other rank trains the same model.
  std::vector<Updater const*> updaters;
  /// By type of rule, for those that have a tensor pass. A cross-check's step has none.
  std::map<int, Adapter const*> adapters;
  std::map<int, Transformer const*> transformers;

  template <std::derived_from<StepPart> Part, class... Args>
    requires std::constructible_from<Part, Args const&...>
  Part* make(Args const&... args) {
    std::unique_ptr<StepPart>& held = owned_.emplace_back();
    auto* const part = new Part(args...);
    held.reset(part);
    return part;
  }

 private:
  std::vector<std::unique_ptr<StepPart>> owned_;
};

}  // namespace keel::detail
