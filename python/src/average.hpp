#pragma once

#include <cstdint>

#include <keel/math/detail/step/average.hpp>

namespace keel::python {

/// `detail::AveragingBody` with an average that may be null, which saves a set of kernels.
template <detail::Updating Update>
struct MayAverageBody : detail::AveragingBody<Update> {
  template <math::Value V>
  using Pending = typename detail::AveragingBody<Update>::template Pending<V>;

  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE Pending<typename Io::Value> compute(Io io) const {
    using Started = decltype(io.start_load(this->average));
    auto const before = this->average != nullptr ? io.start_load(this->average) : Started{};
    return {Update::compute(io), before()};
  }
  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE typename Io::Value commit(Io io,
                                                Pending<typename Io::Value> const& pending) const {
    auto const stored = Update::commit(io, pending.next);
    if (this->average != nullptr)
      io.store(this->average, detail::moved_towards(pending.average, stored, this->rate));
    return stored;
  }

  KEEL_HD KEEL_INLINE void one(detail::Access<detail::Scalar> io,
                               detail::ElementSummary& summary) const
    requires(!detail::BlockBody<Update>)
  {
    Update::one(io, summary);
    follow(io.index, 1, summary);
  }
  KEEL_HD KEEL_INLINE void one_block(std::int64_t first, int count,
                                     detail::ElementSummary& summary) const
    requires detail::BlockBody<Update>
  {
    Update::one_block(first, count, summary);
    follow(first, count, summary);
  }

 private:
  KEEL_HD KEEL_INLINE void follow(std::int64_t first, int count,
                                  detail::ElementSummary& summary) const {
    if (this->average == nullptr) return;
    detail::AverageBody<typename Update::state_type, typename Update::weight_type> const follower{
        this->weights, this->master, this->average, this->rate};
    for (detail::Access<detail::Scalar> io{first}; io.index != first + count; ++io.index)
      follower.one(io, summary);
  }
};

/// Makes that of an update's body.
template <detail::BodyLoop Loop>
struct MayAverageLoop {
  using is_body_loop = void;

  Loop const& loop;
  float* average;
  float rate;

  KEEL_DETAIL_ANY_SPACE
  template <detail::Updating Update>
  KEEL_HD KEEL_INLINE void operator()(Update const& update) const {
    loop(MayAverageBody<Update>{{update, average, rate}});
  }
};

}  // namespace keel::python
