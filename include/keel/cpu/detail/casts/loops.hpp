#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <keel/cpu/backend.hpp>
#include <keel/cpu/detail/casts/decode.hpp>
#include <keel/cpu/detail/casts/encode.hpp>
#include <keel/cpu/detail/casts/transpose.hpp>

namespace keel::detail {

/// A matrix cut into patches, which threads share.
class Patches {
 public:
  /// The side of a patch that is transposed. It and its copy stay in the second-level cache.
  static constexpr std::int64_t side = 256;
  /// A copy's rows are a line longer, or they would all fall into a few of the cache's sets.
  static constexpr std::int64_t copy_stride = side + 64;

  static Patches squares(Device<Cpu> const& device, MatrixShape whole) {
    return {device, whole, {side, side}};
  }

  /// Patches that are contiguous, and no more than `most` elements unless `whole_rows` forbids it.
  static Patches strips(Device<Cpu> const& device, MatrixShape whole, bool whole_rows = false) {
    constexpr std::int64_t most = elements_per_thread;
    std::int64_t const cols = whole_rows ? whole.cols : least(whole.cols, most);
    return {device, whole, {greatest<std::int64_t>(most / cols, 1), cols}};
  }

  [[nodiscard]] int threads() const { return threads_; }

  /// Calls `work(patch, thread)`.
  template <std::invocable<Patch, int> Work>
  void each(Work const& work) const {
    on_threads(threads_, [&](int part, int parts) {
      for (std::int64_t i = count_ * part / parts; i < count_ * (part + 1) / parts; ++i)
        work(at(i), part);
    });
  }

 private:
  Patches(Device<Cpu> const& device, MatrixShape whole, MatrixShape each)
      : whole_(whole),
        each_(each),
        across_(ceil_div(whole.cols, each.cols)),
        count_(across_ * ceil_div(whole.rows, each.rows)),
        threads_(threads_for(device.settings().threads,
                             least(count_, whole.rows * whole.cols / elements_per_thread))) {}

  [[nodiscard]] Patch at(std::int64_t index) const {
    std::int64_t const row = index / across_ * each_.rows;
    std::int64_t const col = index % across_ * each_.cols;
    return {row, col, {least(each_.rows, whole_.rows - row), least(each_.cols, whole_.cols - col)}};
  }

  MatrixShape whole_;
  MatrixShape each_;
  std::int64_t across_;
  std::int64_t count_;
  int threads_;
};

/// Room for each thread's copies of a square patch. Allocated beforehand, because an exception may
/// not leave a parallel region.
template <std::copyable T>
class PatchCopies {
 public:
  PatchCopies(Device<Cpu> const& device, Patches const& patches, std::int64_t each = 1)
      : each_(each),
        memory_(device, static_cast<std::size_t>(patches.threads() * each * items) * sizeof(T),
                Lifetime::scratch) {}

  [[nodiscard]] Strided<T> of(int thread, int which = 0) const {
    return {static_cast<T*>(memory_.data()) + (thread * each_ + which) * items,
            Patches::copy_stride};
  }

  [[nodiscard]] Strided<T const> transposed(int thread, Strided<T const> from,
                                            MatrixShape shape) const {
    Strided<T> const to = of(thread);
    transpose_items(to.first, to.stride, from.first, from.stride, shape);
    return {to.first, to.stride};
  }

 private:
  static constexpr std::int64_t items = Patches::side * Patches::copy_stride;

  std::int64_t each_;
  Buffer<Cpu> memory_;
};

template <>
struct CastLoop<Cpu> {
  static constexpr bool on_host = true;

  template <HasTensorScale S, Element T>
  static void measure(Device<Cpu> const& device, TensorScale* scale, T const* from,
                      std::int64_t count) {
    std::uint64_t amax = 0;
    Patches::strips(device, {1, count}).each([&](Patch patch, int /*thread*/) {
      std::uint32_t found = 0;
      dispatch(device.settings().isa, AmaxTask<T>{{from + patch.col, 0}, patch.shape, &found});
      AtomicCombine::maximum(amax, found);
    });
    *scale = S::tensor_scale(static_cast<std::uint32_t>(amax));
  }

  template <Scaling S, Element T>
  static void quantize(Device<Cpu> const& device, CastPlan<T> const& plan) {
    if (plan.transposed.codes == nullptr) {
      quantize_strips<S>(device, plan);
    } else if constexpr (HasScales<S>) {
      if constexpr (ScalesRows<S>) measure_lines<S>(device, plan);
      quantize_twice<S>(device, plan);
    } else {
      quantize_and_transpose<S>(device, plan);
    }
    plan.add({plan.template rounded<S>(), 0, 0, 0, 0});
  }

  template <Scaling S, Element T>
  static void dequantize(Device<Cpu> const& device, T* to, CodedMatrix const& from,
                         TensorScale const* tensor) {
    Patches::strips(device, from.shape).each([&](Patch patch, int /*thread*/) {
      dispatch(device.settings().isa, DecodeTask<S, T>{to, from, scale_settings<S>(tensor), patch});
    });
  }

  static void transpose(Device<Cpu> const& device, std::uint8_t* to, std::uint8_t const* from,
                        MatrixShape shape) {
    Patches const patches = Patches::squares(device, shape);
    PatchCopies<std::uint8_t> const copies(device, patches);
    patches.each([&](Patch patch, int thread) {
      copy_rows(
          part_of(to, shape.rows, patch.col, patch.row),
          copies.transposed(thread, part_of(from, shape.cols, patch.row, patch.col), patch.shape),
          patch.shape.transposed());
    });
  }

  static void move_scales(Device<Cpu> const& /*device*/, MoveScale move) {
    for (std::int64_t row = 0; row < move.to_grid.rows; ++row)
      for (std::int64_t block = 0; block < move.to_grid.blocks; ++block) move(row, block);
  }

 private:
  template <Element T>
  static Strided<T const> source(CastPlan<T> const& plan, Patch patch) {
    return part_of(plan.from, plan.straight.shape.cols, patch.row, patch.col);
  }

  template <Scaling S>
  static Strided<std::uint8_t> codes(CodedMatrix const& matrix, Patch patch) {
    return part_of(matrix.codes, matrix.row_bytes, patch.row,
                   patch.col / codes_per_byte<typename S::Format>);
  }

  /// Whole lines at a time, which a transposition's own stores are not.
  static void copy_rows(Strided<std::uint8_t> to, Strided<std::uint8_t const> from,
                        MatrixShape shape) {
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      prefetch_row(to.row(row), rows_ahead * to.stride, shape.cols);
      std::memcpy(to.row(row), from.row(row), static_cast<std::size_t>(shape.cols));
    }
  }

  template <Scaling S, Element T>
  static void encode(Device<Cpu> const& device, CastPlan<T> const& plan, CodedMatrix const& matrix,
                     Patch patch, Strided<std::uint8_t> to, Strided<T const> from) {
    CastCounts counts{};
    dispatch(device.settings().isa, EncodeTask<S, T>{plan, matrix, patch, to, from, counts});
    plan.add(counts);
  }

  template <Scaling S, Element T>
  static void quantize_strips(Device<Cpu> const& device, CastPlan<T> const& plan) {
    CodedMatrix const& matrix = plan.straight;
    Patches::strips(device, matrix.shape, ScalesRows<S>).each([&](Patch patch, int /*thread*/) {
      encode<S>(device, plan, matrix, patch, codes<S>(matrix, patch), source(plan, patch));
    });
  }

  template <Scaling S, Element T>
  static void quantize_and_transpose(Device<Cpu> const& device, CastPlan<T> const& plan) {
    Patches const patches = Patches::squares(device, plan.straight.shape);
    PatchCopies<std::uint8_t> const copies(device, patches, 2);
    patches.each([&](Patch patch, int thread) {
      Strided<std::uint8_t> const to =
          plan.straight.codes != nullptr ? codes<S>(plan.straight, patch) : copies.of(thread, 1);
      encode<S>(device, plan, plan.straight, patch, to, source(plan, patch));
      copy_rows(codes<S>(plan.transposed, patch.transposed()),
                copies.transposed(thread, {to.first, to.stride}, patch.shape),
                patch.shape.transposed());
    });
  }

  /// Calls `work(matrix, patch, values)` for each square of each copy that is wanted.
  template <Element T, std::invocable<CodedMatrix const&, Patch, Strided<T const>> Work>
  static void each_copy(Device<Cpu> const& device, CastPlan<T> const& plan, Work const& work) {
    Patches const patches = Patches::squares(device, plan.straight.shape);
    PatchCopies<T> const copies(device, patches);
    patches.each([&](Patch patch, int thread) {
      if (plan.straight.codes != nullptr) work(plan.straight, patch, source(plan, patch));
      work(plan.transposed, patch.transposed(),
           copies.transposed(thread, source(plan, patch), patch.shape));
    });
  }

  template <HasScales S, Element T>
  static void quantize_twice(Device<Cpu> const& device, CastPlan<T> const& plan) {
    each_copy(device, plan, [&](CodedMatrix const& matrix, Patch patch, Strided<T const> from) {
      encode<S>(device, plan, matrix, patch, codes<S>(matrix, patch), from);
    });
  }

  /// The scales of rows and of columns, which no one patch can know.
  template <ScalesRows S, Element T>
  static void measure_lines(Device<Cpu> const& device, CastPlan<T> const& plan) {
    for (CodedMatrix const* matrix : {&plan.straight, &plan.transposed})
      device.zero(matrix->scales, static_cast<std::size_t>(matrix->grid.count()) * sizeof(float));
    each_copy(device, plan, [&](CodedMatrix const& matrix, Patch patch, Strided<T const> from) {
      std::uint32_t amaxes[Patches::side];
      dispatch(device.settings().isa, AmaxTask<T>{from, patch.shape, amaxes});
      for (std::int64_t row = 0; row < patch.shape.rows; ++row)
        raise(static_cast<float*>(matrix.scales) + patch.row + row, row_scale<S>(amaxes[row]));
    });
  }

  /// An atomic maximum.
  static void raise(float* scale, std::uint32_t bits) {
    auto wanted = bit_cast<float>(bits);
    float seen = 0;
    while (bit_cast<std::uint32_t>(seen) < bits &&
           !__atomic_compare_exchange(scale, &seen, &wanted, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
    }
  }
};

}  // namespace keel::detail
