#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include <keel/core/detail/memory.hpp>
#include <keel/core/detail/step_record.hpp>
#include <keel/math/detail/step/stats.hpp>
#include <keel/ops/ranges.hpp>

namespace keel {

/// A probe's name, whole or in two parts that are joined by a dot: `{unit, "ln1.in"}`. The parts
/// cost nothing while probes are off, as joining them at the call would.
struct ProbeLabel {
  std::string_view scope;
  std::string_view name;

  template <std::convertible_to<std::string_view> Text>
  constexpr ProbeLabel(Text const& whole) : name(whole) {}
  constexpr ProbeLabel(std::string_view first, std::string_view second)
      : scope(first), name(second) {}
};

namespace detail {

/// All that a probe has seen. All-zero bytes are empty.
struct ProbeSlot {
  double max_abs;
  double squares;
  std::int64_t elements;
  std::int64_t non_finite;
};

/// A back-end task that moves one call's statistics into its probe's slot.
struct FoldProbe {
  GradRecord* record;
  ProbeSlot* slot;
  std::int64_t count;
  float const* scale;  ///< Null for values that carry none.
  ProbeFault* first;   ///< Null if the call is no part of a step.
  std::int64_t batch;
  ProbeName name;

  KEEL_HD void once() const {
    double const divisor = scale != nullptr ? *scale : 1.0;
    slot->max_abs = (math::max)(slot->max_abs, record->max_abs() / divisor);
    slot->squares += record->squares.value() / (divisor * divisor);
    slot->elements += count;
    slot->non_finite += static_cast<std::int64_t>(record->non_finite);
    if (record->first_fault && first != nullptr && !first->batch)
      *first = {Fault::at(batch, false), record->first_fault.position(), scale != nullptr ? 1 : 0,
                name};
    *record = {};
  }
  KEEL_HD static void each(std::int64_t /*index*/) {}
};

template <class R>
concept ProbedRange = requires(R range) {
  std::ranges::ssize(range);
  requires Element<std::remove_cvref_t<decltype(*std::ranges::data(range))>>;
};

template <Backend B>
struct ProbeAccess;

}  // namespace detail

/// What `probes()` gives when the policies have no `Probing`. Its calls compile to nothing.
struct NoProbes {
  static constexpr bool enabled = false;

  template <Element T>
  static void record(ProbeLabel /*name*/, T const* /*values*/, std::int64_t /*count*/) {}
  template <Element T>
  static void record_gradient(ProbeLabel /*name*/, T const* /*values*/, std::int64_t /*count*/) {}
  static void record(ProbeLabel /*name*/, detail::ProbedRange auto const& /*values*/) {}
  static void record_gradient(ProbeLabel /*name*/, detail::ProbedRange auto const& /*values*/) {}
  static void set_active(bool /*active*/) {}
  [[nodiscard]] static bool active() { return false; }
  static void reset() {}
  [[nodiscard]] static std::vector<ProbeRange> ranges() { return {}; }
};

/// Watches a model's tensors. A step in which one is not finite is skipped, and its report names
/// the first such call.
template <Backend B>
class Probes {
 public:
  static constexpr bool enabled = true;

  /// Enqueues one read of `values`, in the forward or the backward pass. It neither waits nor
  /// allocates on the back end, so a CUDA graph can capture it.
  /// @throws std::invalid_argument for a name of more than 255 bytes, one name too many, one that
  /// `record_gradient` has used, or memory that the back end cannot read.
  template <Element T>
  void record(ProbeLabel name, T const* values, std::int64_t count) {
    measure(name, values, count, nullptr);
  }

  /// The same for values that carry the loss scale, whose range is kept without it.
  template <Element T>
  void record_gradient(ProbeLabel name, T const* values, std::int64_t count) {
    measure(name, values, count, scale_);
  }

  /// `record` for a contiguous range, such as a span.
  void record(ProbeLabel name, detail::ProbedRange auto const& values) {
    record(name, std::ranges::data(values), std::ranges::ssize(values));
  }
  /// `record_gradient` for a contiguous range.
  void record_gradient(ProbeLabel name, detail::ProbedRange auto const& values) {
    record_gradient(name, std::ranges::data(values), std::ranges::ssize(values));
  }

  /// While inactive, calls return at once: for probing one step in many.
  void set_active(bool active) { active_ = active; }

  /// What `set_active` was last given. True at first.
  [[nodiscard]] bool active() const { return active_; }

  /// Forgets the ranges.
  void reset() { device_.zero(memory_.data(), memory_.bytes()); }

  /// What each probe has seen on this rank, in the order of their first calls. Waits.
  [[nodiscard]] std::vector<ProbeRange> ranges() const {
    auto const slots = detail::fetch(device_, this->slots(), std::ssize(entries_));
    std::vector<ProbeRange> list(entries_.size());
    for (auto const& [name, entry] : entries_) {
      detail::ProbeSlot const& slot = slots[entry.slot];
      auto const finite =
          static_cast<double>(detail::greatest<std::int64_t>(slot.elements - slot.non_finite, 1));
      list[entry.slot] = {name,          entry.gradient,
                          slot.max_abs,  math::sqrt(slot.squares / finite),
                          slot.elements, slot.non_finite};
    }
    return list;
  }

 private:
  friend struct detail::ProbeAccess<B>;

  struct Entry {
    std::size_t slot;
    bool gradient;
  };

  Probes(detail::Device<B> const& device, std::int64_t capacity, detail::ProbeFault* first,
         float const* scale)
      : device_(device),
        memory_(device, bytes(capacity), detail::Lifetime::state),
        capacity_(capacity),
        first_(first),
        scale_(scale) {
    reset();
  }

  static std::size_t bytes(std::int64_t capacity) {
    if (capacity < 1 || capacity > 1 << 20)
      detail::refuse("Probing.capacity must be between 1 and 2^20, but is ", capacity);
    return sizeof(detail::GradRecord) +
           static_cast<std::size_t>(capacity) * sizeof(detail::ProbeSlot);
  }

  [[nodiscard]] detail::GradRecord* scratch() const {
    return static_cast<detail::GradRecord*>(memory_.data());
  }
  [[nodiscard]] detail::ProbeSlot* slots() const {
    return reinterpret_cast<detail::ProbeSlot*>(scratch() + 1);
  }

  template <Element T>
  void measure(ProbeLabel label, T const* values, std::int64_t count, float const* scale) {
    if (!active_) return;
    std::string const name =
        detail::concat(label.scope, label.scope.empty() ? "" : ".", label.name);
    device_.check({detail::concat("the probe '", name, "'"), values, count, dtype_of<T>});
    detail::FoldProbe task{scratch(),
                           slots() + slot_of(name, scale != nullptr),
                           count,
                           scale,
                           batch_ >= 0 ? first_ : nullptr,
                           batch_,
                           {}};
    name.copy(task.name.text, detail::ProbeName::longest);

    detail::Segment const row = detail::segment_to_measure(values, count);
    device_.template stats<detail::Native<T>>(table_of(row), nullptr, scratch());
    device_.decide(task, 0);
  }

  std::size_t slot_of(std::string const& name, bool gradient) {
    using detail::refuse;
    if (auto const found = entries_.find(name); found != entries_.end()) {
      if (found->second.gradient != gradient)
        refuse("the probe '", name, "' is recorded both as a gradient and not");
      return found->second.slot;
    }
    if (name.empty() || name.size() > detail::ProbeName::longest)
      refuse("a probe's name must have 1 to 255 bytes, but '", name.substr(0, 80), "' has ",
             name.size());
    if (std::ssize(entries_) == capacity_)
      refuse("the probe '", name, "' is one more than Probing.capacity, which is ", capacity_);
    return entries_.emplace(name, Entry{entries_.size(), gradient}).first->second.slot;
  }

  detail::Device<B> device_;
  detail::Buffer<B> memory_;
  std::int64_t capacity_;
  detail::ProbeFault* first_;
  float const* scale_;
  std::map<std::string, Entry, std::less<>> entries_;
  std::int64_t batch_ = 0;
  bool active_ = true;
};

namespace detail {

/// What only a probes' owner may do.
template <Backend B>
struct ProbeAccess {
  static Probes<B> make(Device<B> const& device, std::int64_t capacity, ProbeFault* first,
                        float const* scale) {
    return {device, capacity, first, scale};
  }
  static std::size_t bytes(std::int64_t capacity) { return Probes<B>::bytes(capacity); }

  /// Says which micro-batch the calls belong to, or with -1 that they must not stop a step.
  static void set_micro_batch(Probes<B>& probes, std::int64_t batch) { probes.batch_ = batch; }
};

}  // namespace detail
}  // namespace keel
