#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <keel/policy/detail/counters.hpp>
#include <keel/policy/detail/progress.hpp>
#include <keel/train/detail/state/tensor_slice.hpp>
#include <keel/train/detail/step/groups.hpp>
#include <keel/train/detail/step/run_history.hpp>

namespace keel::detail {

/// All the state of an `Optimizer` or an `Engine` between two steps, with the types erased, so that
/// the code that saves it is compiled once. `run_state(owner)` makes one. Every member may wait.
class RunState {
 public:
  RunState() = default;
  RunState(RunState const&) = delete;
  RunState& operator=(RunState const&) = delete;
  virtual ~RunState() = default;

  // Ranks. Unless these are overridden there is one.

  [[nodiscard]] virtual int rank() const { return 0; }
  [[nodiscard]] virtual int world() const { return 1; }

  /// True for an `Optimizer` with a communicator, whose ranks each have a model of their own, even
  /// where names agree. `tensors`, `steps` and `slices` are then this rank's alone.
  [[nodiscard]] virtual bool ranks_differ() const { return world() > 1; }

  /// Collective. Every rank's text.
  [[nodiscard]] virtual std::vector<std::string> all_gather(std::string const& mine) {
    return {mine};
  }

  /// Collective. The length must be the same on all ranks.
  virtual void broadcast(std::span<std::byte> /*bytes*/, int /*root*/) {}

  /// Collective. Gives an array of a slice that is `everywhere` the values that `root` has.
  virtual void replicate(TensorSlice const& /*slice*/, std::span<std::byte> /*array*/,
                         int /*root*/) {}

  // What to save.

  [[nodiscard]] virtual TensorList const& tensors() const = 0;
  [[nodiscard]] virtual GroupTable const& groups() const = 0;

  /// How many slots a tensor has; 0 if it is frozen.
  [[nodiscard]] virtual int slots_of(std::size_t tensor) const {
    return tensors().all()[tensor].options.frozen ? 0 : groups().of(tensor).slots;
  }

  /// Whether the tensors that are not frozen have a `WeightAverage`.
  [[nodiscard]] virtual bool has_average() const = 0;

  [[nodiscard]] bool averages(std::size_t tensor) const {
    return has_average() && !tensors().all()[tensor].options.frozen;
  }

  /// All that this rank holds, frozen tensors included, with no empty slice. See `owned_slices`.
  [[nodiscard]] virtual std::vector<TensorSlice> slices() const = 0;

  /// Each tensor's own count of updates.
  [[nodiscard]] virtual std::vector<std::int64_t> steps() = 0;

  /// The same on every rank. "run.attempts" is the step, "run.diverged_at" the step at which the
  /// last flagged divergence began or 0, and "rule.kind" is `rule_kind()`.
  [[nodiscard]] virtual Counters counters() = 0;

  /// Those of the delayed scales. Like `tensors`, they may be this rank's alone.
  [[nodiscard]] virtual Counters scale_histories() = 0;

  /// What the slots of tensors in no group mean, and what a given tensor's do.
  [[nodiscard]] std::string const& rule_kind() const { return groups().all()[0].kind; }
  [[nodiscard]] std::string const& rule_kind(std::size_t tensor) const {
    return groups().of(tensor).kind;
  }

  /// Refuses `call` while declared tensors have no values.
  virtual void require_values(char const* /*call*/) const {}

  /// The program's settings, in lines of the form "Type.setting = value".
  [[nodiscard]] virtual std::string settings() const = 0;

  /// Lines that `settings` ends with.
  std::string owner_settings;

  /// What the program has said of one tensor, besides its shape and type, by name.
  [[nodiscard]] Counters settings_of(std::size_t index) const {
    Tensor const& tensor = tensors().all()[index];
    TensorOptions const& options = tensor.options;
    Counters all{{"frozen", options.frozen ? "true" : "false"}};
    if (options.frozen) return all;
    all["decay"] = options.decay ? "true" : "false";
    all["group"] = concat("'", options.group, "'");
    if (tensor.declared) all["unit"] = concat("'", options.unit, "'");
    if (options.fp8 != Fp8Copy::none) all["fp8"] = name_of(options.fp8);
    if (ranks_differ())
      all["counted_on"] = options.replicated ? concat(options.counted_on) : "each rank";
    if (!finds_gradients && tensor.count > 0)
      all["gradient"] =
          tensor.declared || tensor.grads != nullptr ? name_of(tensor.grad_type) : "absent";
    return all;
  }

  /// Whether `set_has_gradient` keeps a tensor out of the steps.
  [[nodiscard]] virtual bool is_held(std::size_t tensor) const = 0;

  /// For an owner that finds its gradients anew at each step, and so holds no tensor.
  bool finds_gradients = false;

  [[nodiscard]] virtual RunHistory& history() const = 0;
  [[nodiscard]] virtual Outcome last_outcome() const = 0;

  /// Takes the scale policy's state from another run's counters, and changes nothing else. Refuses
  /// if that does not give the `expected` scale.
  virtual void set_scale(Counters const& other, float expected) = 0;

  /// Whether a slice is in host memory, which any thread may write.
  [[nodiscard]] virtual bool is_on_host(TensorSlice const& slice) const = 0;

  /// Copies bytes of one of a slice's arrays to the host.
  virtual void download(TensorSlice const& slice, void* to, void const* from,
                        std::size_t bytes) = 0;

  // Loading: `check` first, which changes nothing, then any of the others, and `finish_load` last.

  /// Refuses counters that cannot be read, and lists what will not go on as it was.
  [[nodiscard]] virtual std::vector<std::string> check(Counters const& saved) const = 0;

  /// The same for scales' histories.
  [[nodiscard]] virtual std::vector<std::string> check_scale_histories(
      Counters const& saved) const = 0;

  /// Collective, after `finish_load`.
  virtual void set_scale_histories(Counters const& saved) = 0;

  /// Also clears a fatal verdict. Whatever `saved` lacks starts fresh.
  virtual void set_counters(Counters const& saved) = 0;
  virtual void hold(std::size_t tensor) = 0;
  virtual void set_steps(std::span<std::int64_t const> steps) = 0;
  virtual void upload(TensorSlice const& slice, void* to, void const* from, std::size_t bytes) = 0;

  /// Collective. Brings the slices' weights to where the model reads them, and drops snapshots.
  /// With `complete`, every declared tensor now has its values, as after `initialize`.
  void finish_load(bool complete) {
    distribute_weights(complete);
    if (after_load != nullptr) after_load(owner);
  }

  /// For an owner whose model reads copies of the weights.
  void (*after_load)(void* owner) = nullptr;
  void* owner = nullptr;

  /// The slices that steps change.
  [[nodiscard]] std::vector<TensorSlice> trained_slices() const {
    std::vector<TensorSlice> list;
    for (TensorSlice const& slice : slices())
      if (!tensors().all()[slice.tensor].options.frozen) list.push_back(slice);
    return list;
  }

  /// The slices that this rank answers for.
  [[nodiscard]] std::vector<TensorSlice> owned() const {
    return ranks_differ() ? slices() : owned_slices(slices(), rank(), world());
  }

  /// Collective. After each rank has written what it owns, gives all ranks what they all hold.
  template <std::predicate<TensorSlice const&> Written>
  void replicate_owned(Written written) {
    replicate_owned(slices(), written);
  }

  /// The same where the ranks have divided only `common` among them.
  template <std::predicate<TensorSlice const&> Written>
  void replicate_owned(std::vector<TensorSlice> common, Written written) {
    std::erase_if(common, [](TensorSlice const& slice) { return !slice.everywhere; });
    for (int root = 0; root < world(); ++root) {
      for (TensorSlice const& slice : owned_slices(common, root, world())) {
        if (written(slice))
          slice.for_each_array([&](std::span<std::byte> array) { replicate(slice, array, root); });
      }
    }
  }

 protected:
  virtual void distribute_weights(bool complete) = 0;
};

}  // namespace keel::detail
