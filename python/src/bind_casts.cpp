#include "bind_casts.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <utility>
#include <vector>

#include <keel/cpu/backend.hpp>
#include <keel/math/detail/casts/plan.hpp>

#include "address.hpp"
#include "casts.hpp"

namespace keel::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using HistoryState = detail::AdvanceHistory::State;

/// The rows and the blocks of a matrix's scales, with the layout's padding.
std::pair<std::int64_t, std::int64_t> scale_grid(ScalingKind scaling, ScaleLayout layout,
                                                 std::int64_t rows, std::int64_t cols) {
  using namespace detail;
  auto* of = &ScaleGrid::of<TensorScaling<E4m3>>;
  if (scaling == ScalingKind::row) of = &ScaleGrid::of<RowScaling<E4m3>>;
  if (scaling == ScalingKind::block) of = &ScaleGrid::of<BlockScaling<E4m3>>;
  if (scaling == ScalingKind::mxfp8) of = &ScaleGrid::of<MxScaling<E4m3>>;
  if (scaling == ScalingKind::nvfp4) of = &ScaleGrid::of<Nvfp4Scaling>;
  ScaleGrid const grid = of({rows, cols}, layout);
  return {grid.rows, grid.blocks};
}

/// The state of a history that has just been given those values, or of a new one.
template <Fp8Type Code>
nb::bytes restored(AmaxHistoryOptions options, std::optional<std::vector<float>> const& amaxes) {
  AmaxHistory<Code, Cpu> history(Cpu{}, options);
  if (amaxes) history.restore(*amaxes);
  HistoryState const state{*history.scale().scale, {}, {}};
  return nb::bytes(&state, sizeof state);
}

void bind_recipes(nb::module_& module) {
  nb::enum_<CodeKind>(module, "CodeKind")
      .value("e4m3", CodeKind::e4m3)
      .value("e5m2", CodeKind::e5m2)
      .value("e2m1", CodeKind::e2m1);
  nb::enum_<ScalingKind>(module, "ScalingKind")
      .value("tensor", ScalingKind::tensor)
      .value("delayed", ScalingKind::delayed)
      .value("row", ScalingKind::row)
      .value("block", ScalingKind::block)
      .value("mxfp8", ScalingKind::mxfp8)
      .value("nvfp4", ScalingKind::nvfp4);
  nb::enum_<ScaleLayout>(module, "ScaleLayout")
      .value("cublaslt", ScaleLayout::cublaslt)
      .value("row_major", ScaleLayout::row_major);
  nb::enum_<MxRounding>(module, "MxRounding")
      .value("up", MxRounding::up)
      .value("floor", MxRounding::floor);
  nb::class_<Recipe>(module, "Recipe")
      .def(nb::init<CodeKind, ScalingKind, ScaleLayout, MxRounding>(), "code"_a, "scaling"_a,
           "layout"_a, "rounding"_a = MxRounding::up);
  nb::class_<Coded>(module, "Coded")
      .def(nb::init<std::uintptr_t, std::uintptr_t, std::uintptr_t, std::uintptr_t>(), "codes"_a,
           "scales"_a, "tensor_scale"_a, "history_counts"_a = 0);
  nb::class_<Values>(module, "Values")
      .def(nb::init<std::uintptr_t, DType, std::int64_t, std::int64_t>(), "address"_a, "dtype"_a,
           "rows"_a, "cols"_a);
  module.def("scale_grid", &scale_grid, "scaling"_a, "layout"_a, "rows"_a, "cols"_a);
}

void bind_records(nb::module_& module) {
  module.attr("TENSOR_SCALE_BYTES") = sizeof(TensorScale);
  module.attr("INVERSE_OFFSET") = offsetof(TensorScale, inverse);
  module.attr("COUNTS_BYTES") = sizeof(CastCounts);
  static_assert(offsetof(HistoryState, scale) == 0);
  module.attr("HISTORY_COUNTS_OFFSET") = offsetof(HistoryState, counts);
  module.attr("HISTORY_LAST_OFFSET") = offsetof(HistoryState, last);
  module.def(
      "read_counts",
      [](std::uintptr_t address) {
        CastCounts const& c = *at_address<CastCounts>(address);
        return nb::make_tuple(c.elements, c.saturated, c.flushed, c.non_finite, c.amax());
      },
      "host_address"_a);
  module.def(
      "history_state",
      [](CodeKind code, int length, int margin, std::optional<std::vector<float>> const& amaxes) {
        auto* const make = code == CodeKind::e4m3 ? &restored<e4m3> : &restored<e5m2>;
        return make({length, margin}, amaxes);
      },
      "code"_a, "length"_a, "margin"_a, "amaxes"_a = nb::none());
}

}  // namespace

void bind_casts(nb::module_& module) {
  bind_recipes(module);
  bind_records(module);
  nb::class_<Casts>(module, "Casts")
      .def("quantize", &Casts::quantize, "place"_a, "recipe"_a, "to"_a, "transposed"_a.none(),
           "values"_a, "counts"_a = 0, "seed"_a = nb::none(), Unlocked())
      .def("dequantize", &Casts::dequantize, "place"_a, "recipe"_a, "to"_a, "coded"_a, Unlocked())
      .def(
          "advance",
          [](Casts const& casts, std::uintptr_t place, CodeKind code, std::uintptr_t state,
             std::uintptr_t amaxes, int length, int margin) {
            casts.advance(
                place,
                {at_address<HistoryState>(state), at_address<std::uint32_t>(amaxes), length, margin,
                 code == CodeKind::e4m3 ? +detail::E4m3::largest : +detail::E5m2::largest});
          },
          "place"_a, "code"_a, "state"_a, "amaxes"_a, "length"_a, "margin"_a);
  module.def("casts", &cpu_casts, "The CPU's casts.");
}

}  // namespace keel::python
