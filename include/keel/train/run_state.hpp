#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <keel/core/parameters.hpp>
#include <keel/policy/counters.hpp>

namespace keel::detail {

/// An array of a share. `data` is null where the share has none.
struct ShareArray {
  void* data = nullptr;
  DType type = DType::f32;
};

/// A run of one tensor's elements that this rank holds, with all the state that goes with them.
struct Share {
  std::size_t tensor = 0;
  std::int64_t offset = 0;  ///< In the tensor.
  std::int64_t count = 0;
  bool everywhere = false;  ///< Every rank holds the same, and lists it in the same order.
  bool on_host = false;     ///< In host memory, whatever the back end.
  ShareArray weights;
  ShareArray master;
  std::array<ShareArray, max_slots> slots;

  /// Its elements [first, first + length).
  [[nodiscard]] Share part(std::int64_t first, std::int64_t length) const {
    Share cut = *this;
    cut.offset += first;
    cut.count = length;
    cut.for_each_array([&](ShareArray& array) {
      array.data = static_cast<std::byte*>(array.data) + first * size_of(array.type);
    });
    return cut;
  }

  /// Visits it in parts that are small enough to copy through the cache.
  template <std::invocable<Share const&> Visit>
  void for_each_part(Visit visit) const {
    constexpr std::int64_t length = 1 << 16;
    for (std::int64_t first = 0; first < count; first += length)
      visit(part(first, least(length, count - first)));
  }

  template <std::invocable<ShareArray&> Visit>
  void for_each_array(Visit visit) {
    for (ShareArray* array : {&weights, &master})
      if (array->data != nullptr) visit(*array);
    for (ShareArray& array : slots)
      if (array.data != nullptr) visit(array);
  }
};

/// The shares that `rank` answers for: its own, and an equal part of those that all ranks hold.
/// Over all ranks they cover each element once.
inline std::vector<Share> owned_shares(std::span<Share const> held, int rank, int world) {
  std::int64_t common = 0;
  for (Share const& share : held) common += share.everywhere ? share.count : 0;
  std::int64_t const each = ceil_div(common, world);
  std::vector<Share> owned;
  std::int64_t start = 0;
  for (Share const& share : held) {
    if (!share.everywhere) {
      owned.push_back(share);
      continue;
    }
    std::int64_t const first = greatest(rank * each, start);
    std::int64_t const last = least((rank + 1) * each, start + share.count);
    if (first < last) owned.push_back(share.part(first - start, last - first));
    start += share.count;
  }
  return owned;
}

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
  virtual void publish(bool complete) = 0;

  /// The shares that this rank answers for.
  [[nodiscard]] std::vector<Share> owned() const {
    return ranks_differ() ? shares() : owned_shares(shares(), rank(), world());
  }

  /// Collective. After each rank has written what it owns, gives all ranks what they all hold.
  template <std::predicate<Share const&> Written>
  void spread(Written written) {
    std::vector<Share> common = shares();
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
    read(share, share.master.data != nullptr ? share.master : share.weights, values);
  }

  /// Sets master and weights. A finite value that the weights cannot hold saturates there.
  void write_weights(Share const& share, std::span<float const> values) {
    if (share.master.data != nullptr) write(share, share.master, values);
    write(share, share.weights, values);
  }

  void read(Share const& share, ShareArray array, std::span<float> values) {
    if (array.type == DType::f32)
      return download(share, values.data(), array.data, values.size_bytes());
    array.type == DType::f16 ? read_as<half>(share, array, values)
                             : read_as<bfloat16>(share, array, values);
  }

  void write(Share const& share, ShareArray array, std::span<float const> values) {
    if (array.type == DType::f32)
      return upload(share, array.data, values.data(), values.size_bytes());
    array.type == DType::f16 ? write_as<half>(share, array, values)
                             : write_as<bfloat16>(share, array, values);
  }

 private:
  template <Element T>
  void read_as(Share const& share, ShareArray array, std::span<float> values) {
    std::vector<T> stored(values.size());
    download(share, stored.data(), array.data, stored.size() * sizeof(T));
    std::ranges::copy(stored, values.begin());
  }

  template <Element T>
  void write_as(Share const& share, ShareArray array, std::span<float const> values) {
    constexpr std::uint32_t limit = largest_bits(dtype_of<T>);
    std::vector<T> stored(values.size());
    std::ranges::transform(values, stored.begin(), [](float value) {
      std::uint32_t const magnitude = magnitude_bits(value);
      if (magnitude <= limit || magnitude >= infinity_bits) return T(value);
      return T(bit_cast<float>((bit_cast<std::uint32_t>(value) & ~magnitude_mask) | limit));
    });
    upload(share, array.data, stored.data(), stored.size() * sizeof(T));
  }
};

}  // namespace keel::detail
