#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <keel/train/detail/step/step.hpp>

namespace keel::detail {

/// Writes the full-precision weights of all segments to one array, or their excess over it.
template <StatePolicy State, Element T>
struct CopyPrecise {
  using row_type = Segment;

  float* copies;
  bool subtract;

  template <Element W>
  struct Elements {
    W const* weights;
    typename State::template Master<W> const* master;
    float* copy;
    bool subtract;

    KEEL_DETAIL_ANY_SPACE
    template <ElementAccess Io>
    [[nodiscard]] KEEL_HD KEEL_INLINE typename Io::Value compute(Io io) const {
      typename Io::Value const value = State::load_weight(io, weights, master)();
      return subtract ? value - io.load(copy) : value;
    }
    template <math::Value V>
    KEEL_HD KEEL_INLINE static bool accepts(V /*value*/) {
      return true;
    }
    template <ElementAccess Io>
    KEEL_HD KEEL_INLINE void commit(Io io, typename Io::Value value) const {
      io.store(copy, value);
    }
    KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& /*summary*/) const {
      commit(io, compute(io));
    }
  };

  KEEL_DETAIL_ANY_SPACE
  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& row, Loop const& loop) const {
    if (std::same_as<T, float> || row.weight_type == DType::f32) {
      loop(elements<float>(row));
    } else {
      loop(elements<T>(row));
    }
  }

 private:
  template <Element W>
  [[nodiscard]] KEEL_HD KEEL_INLINE Elements<W> elements(Segment const& row) const {
    return {static_cast<W const*>(row.weights),
            static_cast<typename State::template Master<W> const*>(row.master),
            copies + row.first_element, subtract};
  }
};

/// Measures each step's change to the weights, and on request the weights themselves.
class NormTracker : public StepObserver {
 public:
  using StepObserver::StepObserver;

  /// Two for each tensor, over this rank's segments: of the weights, then of the update. Waits.
  [[nodiscard]] virtual std::vector<GradRecord> records() const = 0;
};

template <Backend B, StatePolicy State, Element T>
class NormTrackerOn final : public NormTracker {
 public:
  NormTrackerOn(Device<B> const& device, Step& watched)
      : NormTracker(watched), device_(device), memory_(device, lay_out(nullptr), Lifetime::state) {
    device.zero(memory_.data(), lay_out(memory_.data()));
    arrays_.rows.upload(device);
  }

  void before_verdict(Number /*loss*/, SharedFacts const* /*facts*/) override { copy(false); }

  void after_update() override { measure(true, arrays_.updates); }

  [[nodiscard]] std::vector<GradRecord> records() const override {
    measure(false, arrays_.weights);
    std::vector<GradRecord> all(2 * step().tensors().all().size());
    std::int64_t const chunks = arrays_.rows.table.chunks;
    auto const weights = fetch(device_, arrays_.weights, chunks);
    auto const updates = fetch(device_, arrays_.updates, chunks);
    for (Segment const& row : arrays_.rows.rows) {
      std::size_t const first = 2 * static_cast<std::size_t>(row.tensor);
      all[first].merge(segment_record(row, weights));
      all[first + 1].merge(segment_record(row, updates));
    }
    return all;
  }

 private:
  struct Arrays {
    float* copies = nullptr;
    PlannedTable<Segment> rows;  ///< The step's, with the copies for gradients.
    ChunkStats* weights = nullptr;
    ChunkStats* updates = nullptr;
    GradRecord* total = nullptr;  ///< Statistics need one. It is never read.
  };

  /// Returns the bytes that it takes.
  std::size_t lay_out(void* base) {
    Arena arena(base);
    Table<Segment> const& table = step().layout().segments.table;
    auto* const copies = arena.take<float>(table.elements);
    std::vector<Segment> rows;
    for (Segment const& own : step().segments()) {
      rows.push_back(
          segment_to_measure(base != nullptr ? copies + own.first_element : nullptr, own.count));
      rows.back().tensor = own.tensor;
    }
    arrays_ = {copies,
               {arena, std::move(rows)},
               arena.take<ChunkStats>(table.chunks),
               arena.take<ChunkStats>(table.chunks),
               arena.take<GradRecord>()};
    return arena.used();
  }

  void copy(bool subtract) const {
    device_.elementwise(step().layout().segments.table,
                        CopyPrecise<State, T>{arrays_.copies, subtract}, nullptr);
  }

  void measure(bool subtract, ChunkStats* chunks) const {
    auto const phase = device_.phase("keel norms");
    copy(subtract);
    device_.template stats<float>(arrays_.rows.table, chunks, arrays_.total);
  }

  Device<B> device_;
  Arrays arrays_;
  Buffer<B> memory_;
};

}  // namespace keel::detail
