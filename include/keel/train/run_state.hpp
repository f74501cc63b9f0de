#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <keel/core/parameters.hpp>
#include <keel/policy/counters.hpp>
#include <keel/train/share_values.hpp>

namespace keel::detail {

/// All the state of an `Optimizer` or an `Engine` between two steps, with the types erased, so that
/// the code that saves it is compiled once. `run_state(owner)` makes one. Every member may wait.
class RunState {
 public:
  RunState() = default;
  RunState(RunState const&) = delete;
  RunState& operator=(RunState const&) = delete;
  virtual ~RunState() = default;

  // Ranks.

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int world() const = 0;

  /// True for an `Optimizer` with a communicator, whose ranks each have a model of their own, even
  /// where names agree. `tensors`, `steps` and `shares` are then this rank's alone.
  [[nodiscard]] virtual bool ranks_differ() const = 0;

  /// Collective. Every rank's text.
  [[nodiscard]] virtual std::vector<std::string> all_gather(std::string const& mine) = 0;

  /// Collective. The length must be the same on all ranks.
  virtual void broadcast(std::span<std::byte> bytes, int root) = 0;

  /// Collective. Gives an array of a share that is `everywhere` the values that `root` has.
  virtual void replicate(Share const& share, ShareArray array, int root) = 0;

  // What to save.

  [[nodiscard]] virtual TensorList const& tensors() const = 0;

  /// How many slots a tensor has; 0 if it is frozen.
  [[nodiscard]] virtual int slots_of(std::size_t tensor) const = 0;

  /// All that this rank holds, frozen tensors included, with no empty share. See `owned_shares`.
  [[nodiscard]] virtual std::vector<Share> shares() const = 0;

  /// Each tensor's own count of updates.
  [[nodiscard]] virtual std::vector<std::int64_t> steps() = 0;

  /// The same on every rank. "run.attempts" is the step, "run.diverged_at" the step at which the
  /// last flagged divergence began or 0, and "rule.kind" says what the slots mean.
  [[nodiscard]] virtual Counters counters() = 0;

  /// What the slots mean. Unlike the counters, it is there before the tensors have values.
  [[nodiscard]] virtual std::string rule_kind() const = 0;

  /// Refuses `call` while declared tensors have no values.
  virtual void require_values(char const* /*call*/) const {}

  /// The program's settings, in lines of the form "Type.setting = value".
  [[nodiscard]] virtual std::string settings() const = 0;

  /// Copies bytes of one of a share's arrays to the host.
  virtual void download(Share const& share, void* to, void const* from, std::size_t bytes) = 0;

  // Loading: `check` first, which changes nothing, then any of the others, and `publish` last.

  /// Refuses counters that cannot be read, and lists the policies that will start fresh.
  [[nodiscard]] virtual std::vector<std::string> check(Counters const& saved) const = 0;

  /// Also clears a fatal verdict. Whatever `saved` lacks starts fresh.
  virtual void set_counters(Counters const& saved) = 0;
  virtual void set_steps(std::span<std::int64_t const> steps) = 0;
  virtual void upload(Share const& share, void* to, void const* from, std::size_t bytes) = 0;

  /// Collective. Brings the shares' weights to where the model reads them, and drops snapshots.
  /// With `complete`, every declared tensor now has its values, as after `initialize`.
  void publish(bool complete) {
    publish_weights(complete);
    if (after_publish) after_publish();
  }

  /// For an owner whose model reads copies of the weights.
  std::function<void()> after_publish;

  /// The shares that steps change.
  [[nodiscard]] std::vector<Share> trained_shares() const {
    std::vector<Share> list = shares();
    std::erase_if(list, [&](Share const& s) { return tensors().all()[s.tensor].options.frozen; });
    return list;
  }

  /// The shares that this rank answers for.
  [[nodiscard]] std::vector<Share> owned() const {
    return ranks_differ() ? shares() : owned_shares(shares(), rank(), world());
  }

  /// Collective. After each rank has written what it owns, gives all ranks what they all hold.
  template <std::predicate<Share const&> Written>
  void spread(Written written) {
    spread(shares(), written);
  }

  /// The same where the ranks have divided only `common` among them.
  template <std::predicate<Share const&> Written>
  void spread(std::vector<Share> common, Written written) {
    std::erase_if(common, [](Share const& share) { return !share.everywhere; });
    for (int root = 0; root < world(); ++root) {
      for (Share share : owned_shares(common, root, world())) {
        if (written(share))
          share.for_each_array([&](ShareArray array) { replicate(share, array, root); });
      }
    }
  }

  // Values as floats, whatever they are stored as. `share` may be any `part` of a share.

  /// The weights at their full precision.
  void read_weights(Share const& share, std::span<float> values) {
    read_precise(MemoryOf{*this, share}, share, values);
  }

  /// Sets master and weights. A finite value that the weights cannot hold saturates there.
  void write_weights(Share const& share, std::span<float const> values) {
    write_precise(MemoryOf{*this, share}, share, values);
  }

  void read(Share const& share, ShareArray array, std::span<float> values) {
    read_values(MemoryOf{*this, share}, array, values);
  }

  void write(Share const& share, ShareArray array, std::span<float const> values) {
    write_values(MemoryOf{*this, share}, array, values);
  }

 protected:
  virtual void publish_weights(bool complete) = 0;

 private:
  struct MemoryOf {
    RunState& state;
    Share const& share;

    void download(void* to, void const* from, std::size_t bytes) const {
      state.download(share, to, from, bytes);
    }
    void upload(void* to, void const* from, std::size_t bytes) const {
      state.upload(share, to, from, bytes);
    }
  };
};

}  // namespace keel::detail
