#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/detail/small_codes.hpp>
#include <keel/math/detail/step/update.hpp>

// The fp8 copy of the weights. It is always the cast of what `State::load_weight` gives, so one
// that is written afresh after a load has the bytes that the update wrote.
namespace keel::detail {

static_assert(block_size == mx_block);

/// The scales of a step's tensors, and what casts under them have counted.
struct ScaleArrays {
  TensorScale* scales = nullptr;
  CastCounts* counts = nullptr;
};

/// Writes one segment's copy.
struct CopyWriter {
  std::uint8_t* codes;
  std::uint8_t* block_scales;
  CastCounts* counts;  ///< Null unless the tensor has one scale.
  float scale;
  std::int64_t elements;

  KEEL_HD KEEL_INLINE static CopyWriter of(Segment const& segment, ScaleArrays all) {
    CopyArrays const& copy = segment.copy;
    if (copy.scale < 0) return {copy.codes, copy.block_scales, nullptr, 1, 0};
    return {copy.codes, nullptr, all.counts + copy.scale, all.scales[copy.scale].scale,
            segment.count};
  }

  /// For whole blocks of finite values.
  template <InstructionSet A>
  KEEL_HD KEEL_INLINE void write(Access<A> io, Lanes<A> x, CastTally* tally) const {
    if (codes == nullptr) return;
    Bits<A> const size = io.inside(Bits<A>(x) & magnitude_mask);
    if (block_scales != nullptr) {
      Bits<A> const code = mx_scale_code<E4m3>(io.block_largest(size));
      io.store_by_block(block_scales, code);
      x *= mx_multiplier(code);
    } else {
      x *= scale;
      count(size, io.inside(Bits<A>(x) & magnitude_mask), *tally);
    }
    store_nearest<E4m3>(io, codes, x);
  }

  /// For any block, whose values `load(io)` gives. What is not finite becomes NaN.
  template <std::invocable<Access<Scalar>> Load>
  KEEL_HD KEEL_INLINE void write_block(std::int64_t first, int length, Load load) const {
    if (codes == nullptr) return;
    Lanes<Scalar> multiplier = scale;
    if (block_scales != nullptr) {
      std::uint32_t amax = 0;
      for (Access<Scalar> io{first}; io.index != first + length; ++io.index) {
        std::uint32_t const size = magnitude_bits(load(io).floats.lane[0]);
        if (size < infinity_bits) amax = greatest(amax, size);
      }
      Bits<Scalar> const code = mx_scale_code<E4m3>(Bits<Scalar>(amax));
      Access<Scalar>{first}.store_by_block(block_scales, code);
      multiplier = mx_multiplier(code);
    }
    CastTally tally{};
    std::uint64_t non_finite = 0;
    for (Access<Scalar> io{first}; io.index != first + length; ++io.index) {
      Lanes<Scalar> const x = load(io);
      if (math::is_finite(x.floats.lane[0])) {
        count(Bits(x) & magnitude_mask, Bits(x * multiplier) & magnitude_mask, tally);
        store_nearest<E4m3>(io, codes, x * multiplier);
      } else {
        ++non_finite;
        io.store_codes(codes, E4m3::nan_code);
      }
    }
    if (counts != nullptr) AtomicCombine::add(counts->non_finite, non_finite);
    add(tally, false);
  }

  KEEL_HD KEEL_INLINE void add(CastTally tally, bool starts_row) const {
    if (counts == nullptr) return;
    counts->merge<AtomicCombine>({starts_row ? static_cast<std::uint64_t>(elements) : 0,
                                  tally.saturated, tally.flushed, 0, tally.amax});
  }

 private:
  KEEL_DETAIL_ANY_SPACE
  template <InstructionSet A>
  KEEL_HD KEEL_INLINE void count(Bits<A> size, Bits<A> scaled, CastTally& tally) const {
    std::uint32_t const amax = A::largest_word(size.words);
    tally.amax = greatest(tally.amax, amax);
    if (magnitude_bits(math::mul(bit_cast<float>(amax), scale)) > E4m3::last_finite) [[unlikely]]
      tally.saturated += A::count_negative((Bits<A>(E4m3::last_finite) - scaled).words);
    tally.flushed +=
        A::count_negative(((scaled - (E4m3::last_zero + 1)) & (Bits<A>(0U) - size)).words);
  }
};

/// The `Body` that writes the copy of weights which stay as they are.
template <StatePolicy State, Element W>
struct CopyBody {
  W const* weights;
  typename State::template Master<W> const* master;
  CopyWriter writer;

  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE typename Io::Value compute(Io io) const {
    return State::load_weight(io, weights, master)();
  }
  template <math::Value V>
  KEEL_HD KEEL_INLINE static bool accepts(V value) {
    return FindNonFinite<W>::accepts(value);
  }
  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE void commit(Io io, typename Io::Value value,
                                  CastTally* tally = nullptr) const {
    writer.write(io, value, tally);
  }
  KEEL_HD KEEL_INLINE void one_block(std::int64_t first, int count,
                                     ElementSummary& /*summary*/) const {
    writer.write_block(first, count, [&](Access<Scalar> io) { return compute(io); });
  }
  KEEL_HD KEEL_INLINE void add_tally(CastTally tally, bool starts_row) const {
    writer.add(tally, starts_row);
  }
};

/// An update that writes the copy too, while the new weights are in registers.
template <Updating Update>
struct CopyingUpdateBody {
  Update update;
  CopyWriter writer;

  [[nodiscard]] KEEL_HD KEEL_INLINE auto arrays() const {
    auto all = update.arrays();
    all.include(writer.codes);
    return all;
  }
  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE auto compute(Io io) const {
    return update.compute(io);
  }
  [[nodiscard]] KEEL_HD KEEL_INLINE bool accepts(std::copyable auto const& next) const {
    return update.accepts(next);
  }
  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE void commit(Io io, std::copyable auto const& next,
                                  CastTally* tally = nullptr) const {
    writer.write(io, update.commit(io, next), tally);
  }
  KEEL_HD KEEL_INLINE void one_block(std::int64_t first, int count, ElementSummary& summary) const {
    for (std::int64_t i = first; i < first + count; i += body_step<decltype(update)>)
      run_one(update, i, first + count, summary);
    using Copy = CopyBody<typename Update::state_type, typename Update::weight_type>;
    Copy{update.weights, update.master, writer}.one_block(first, count, summary);
  }
  KEEL_HD KEEL_INLINE void add_tally(CastTally tally, bool starts_row) const {
    writer.add(tally, starts_row);
  }
};

/// Writes the copies of segments whose weights are `T` or `float`.
template <StatePolicy State, Element T>
struct WriteCopies {
  using row_type = Segment;

  ScaleArrays scales;

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    if (segment.copy.codes == nullptr) return;
    if (std::same_as<T, float> || segment.weight_type == DType::f32) {
      run<float>(segment, loop);
    } else {
      run<T>(segment, loop);
    }
  }

 private:
  KEEL_DETAIL_ANY_SPACE
  template <Element W, BodyLoop Loop>
  KEEL_HD KEEL_INLINE void run(Segment const& segment, Loop const& loop) const {
    loop(CopyBody<State, W>{static_cast<W const*>(segment.weights),
                            static_cast<typename State::template Master<W> const*>(segment.master),
                            CopyWriter::of(segment, scales)});
  }
};

/// Has the update bodies that it is given write a segment's copy.
template <BodyLoop Loop>
struct CopyingLoop {
  using is_body_loop = void;

  Loop const& loop;
  CopyWriter writer;

  KEEL_DETAIL_ANY_SPACE
  template <Body B>
  KEEL_HD KEEL_INLINE void operator()(B const& body) const {
    if constexpr (Updating<B>) {
      loop(CopyingUpdateBody<B>{body, writer});
    } else {
      loop(body);
    }
  }
};

/// A `DecidedUpdate` after which each copy is under its latest scale, even if its weights stayed.
template <RowOp Update>
struct CopyingUpdate : Update {
  ScaleArrays scales;

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    using Copies = WriteCopies<typename Update::state_type, typename Update::weight_type>;
    if (!this->decision->apply || !this->tensors[segment.tensor].active)
      Copies{scales}(segment, loop);
    Update::operator()(segment, CopyingLoop<Loop>{loop, CopyWriter::of(segment, scales)});
  }
};

}  // namespace keel::detail
