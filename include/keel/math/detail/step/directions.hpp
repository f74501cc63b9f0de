#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/detail/step/update.hpp>

// The kernels of the tensor pass. Each reads what the update will, and changes none of it.
namespace keel::detail {

/// Hands a loop the update's own body, for its `weight_and_direction`, if the tensor is to be
/// updated.
template <HasDirection Rule, StatePolicy State, Element T, Element Grad>
struct ReadDirections {
  using row_type = Segment;
  using rule_type = Rule;
  static constexpr bool stored_rows = true;

  Decision const* decision;
  typename Rule::Coefficients const* coefficients;  ///< By tensor.
  TensorSettings const* tensors;

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    if (!decision->apply || !tensors[segment.tensor].active) return;
    if (std::same_as<Grad, float> || segment.grad_type == DType::f32) {
      run<float>(segment, loop);
    } else {
      run<Grad>(segment, loop);
    }
  }

 private:
  template <Element G, BodyLoop Loop>
  KEEL_HD KEEL_INLINE void run(Segment const& segment, Loop const& loop) const {
    auto const& own = coefficients[segment.tensor];
    if (std::same_as<T, float> || segment.weight_type == DType::f32) {
      update_segment<Rule, State, float, G>(segment, own, decision->multiplier, {}, false, loop);
    } else {
      update_segment<Rule, State, T, G>(segment, own, decision->multiplier, {}, false, loop);
    }
  }
};

/// The `Body` that stores an update's directions. It works by blocks, as 8-bit slots need.
template <Updating Update>
struct DirectionBody {
  Update update;
  float* to;

  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE typename Io::Value compute(Io io) const {
    return update.weight_and_direction(io).direction;
  }
  template <math::Value V>
  KEEL_HD KEEL_INLINE static bool accepts(V /*value*/) {
    return true;
  }
  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE void commit(Io io, typename Io::Value value) const {
    io.store(to, value);
  }
  KEEL_HD KEEL_INLINE void one_block(std::int64_t first, int count,
                                     ElementSummary& /*summary*/) const {
    for (Access<Scalar> io{first}; io.index != first + count; ++io.index) commit(io, compute(io));
  }
};

template <BodyLoop Loop>
struct DirectionLoop {
  using is_body_loop = void;

  Loop const& loop;
  float* to;

  KEEL_DETAIL_ANY_SPACE
  template <Updating Update>
  KEEL_HD KEEL_INLINE void operator()(Update const& update) const {
    loop(DirectionBody<Update>{update, to});
  }
};

/// Writes each segment's `direction`, given a `ReadDirections`.
template <RowOp Read>
struct WriteDirections : Read {
  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    Read::operator()(segment, DirectionLoop<Loop>{loop, segment.direction});
  }
};

/// Counts the floats of a row that are not finite.
struct FindFaults {
  using row_type = Transfer;

  KEEL_DETAIL_ANY_SPACE
  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Transfer const& row, Loop const& loop) const {
    loop(FindNonFinite<float>{static_cast<float const*>(row.to), 0});
  }
};

/// After any such fault makes all of the row NaN. Each rank's update then rejects all of its part,
/// so no flag has to travel.
struct SpreadFaults {
  using row_type = Transfer;

  ElementSummary const* found;

  KEEL_DETAIL_ANY_SPACE
  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Transfer const& row, Loop const& loop) const {
    if (found->rejected > 0) loop(Assign<float, NotANumber>{static_cast<float*>(row.to), {}});
  }

 private:
  struct NotANumber : Zeros {
    template <ElementAccess Io>
    KEEL_HD KEEL_INLINE typename Io::Value operator()(Io /*io*/) const {
      return bit_cast<float>(opaque(0x7fc00000U));
    }
  };
};

}  // namespace keel::detail
