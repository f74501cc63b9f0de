#pragma once

#include <cstddef>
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
  MasterWriter const* masters = nullptr;  ///< Null where there are none.
  ScaleKeeper const* scales = nullptr;    ///< Null without `Fp8`.
  std::vector<Updater const*> updaters;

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
