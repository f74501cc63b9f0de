#pragma once

#include <concepts>
#include <memory>
#include <type_traits>

#include <keel/train/detail/state/run_state.hpp>

namespace keel {

/// An `Optimizer`, an `Engine`, or a `RunRef` to one.
template <class T>
concept Checkpointable = requires(T& owner) {
  { run_state(owner) } -> std::convertible_to<std::unique_ptr<detail::RunState>>;
};

/// Borrows any optimizer or engine under one type, so that the code which saves and loads it can
/// lie in a file of its own, and be compiled once.
class RunRef {
 public:
  template <class Run>
    requires(!std::same_as<std::remove_const_t<Run>, RunRef> && Checkpointable<Run>)
  /// `run` must outlive it, and stay where it is.
  RunRef(Run& run)
      : run_(&run), state_([](void* held) { return run_state(*static_cast<Run*>(held)); }) {}

 private:
  friend std::unique_ptr<detail::RunState> run_state(RunRef ref) { return ref.state_(ref.run_); }

  void* run_;
  std::unique_ptr<detail::RunState> (*state_)(void*);
};

}  // namespace keel
