#pragma once

#include <concepts>
#include <cstdint>
#include <optional>

#include <keel/ops/quantize.hpp>

#include "address.hpp"
#include "casts.hpp"

namespace keel::python {

/// Calls `visit` with a function that makes keel's view of a `Coded`.
template <Fp8Type Code, std::copy_constructible Visit>
void with_fp8_view(Recipe recipe, Visit visit) {
  auto const codes = [](Coded c) { return at_address<Code>(c.codes); };
  auto const scale = [](Coded c) { return at_address<TensorScale>(c.tensor_scale); };
  if (recipe.scaling == ScalingKind::tensor) {
    visit([&](Coded c) { return TensorFp8{codes(c), scale(c)}; });
  } else if (recipe.scaling == ScalingKind::delayed) {
    visit([&](Coded c) {
      return DelayedFp8{codes(c),
                        DelayedScale<Code>{scale(c), at_address<CastCounts>(c.history_counts)}};
    });
  } else if (recipe.scaling == ScalingKind::row) {
    visit([&](Coded c) { return RowFp8{codes(c), at_address<float>(c.scales)}; });
  } else if (recipe.scaling == ScalingKind::block) {
    visit([&](Coded c) { return BlockFp8{codes(c), at_address<float>(c.scales), recipe.layout}; });
  } else {
    visit([&](Coded c) {
      return Mxfp8{codes(c), at_address<e8m0>(c.scales), recipe.layout, recipe.rounding};
    });
  }
}

template <std::copy_constructible Visit>
void with_view(Recipe recipe, Visit visit) {
  if ((recipe.scaling == ScalingKind::nvfp4) != (recipe.code == CodeKind::e2m1))
    detail::refuse("NVFP4 has e2m1 codes, and no other scaling does");
  if (recipe.code == CodeKind::e4m3) return with_fp8_view<e4m3>(recipe, visit);
  if (recipe.code == CodeKind::e5m2) return with_fp8_view<e5m2>(recipe, visit);
  visit([&](Coded c) {
    return Nvfp4{at_address<e2m1x2>(c.codes), at_address<e4m3>(c.scales),
                 at_address<TensorScale>(c.tensor_scale), recipe.layout};
  });
}

template <Backend B, B (*backend_at)(std::uintptr_t)>
class CastsOn final : public Casts {
 public:
  void quantize(std::uintptr_t place, Recipe recipe, Coded to, std::optional<Coded> transposed,
                Values from, std::uintptr_t counts,
                std::optional<std::uint64_t> seed) const override {
    MatrixShape const shape{from.rows, from.cols};
    QuantizeOptions const options{at_address<CastCounts>(counts), seed};
    auto const cast = [&]<Element T>(T const* values) {
      with_view(recipe, [&](auto view) {
        transposed
            ? keel::quantize(backend_at(place), view(to), view(*transposed), values, shape, options)
            : keel::quantize(backend_at(place), view(to), values, shape, options);
      });
    };
    if (from.dtype == DType::f16) detail::refuse("quantize takes fp32 or bf16, not fp16");
    from.dtype == DType::f32 ? cast(at_address<float const>(from.address))
                             : cast(at_address<bfloat16 const>(from.address));
  }

  void dequantize(std::uintptr_t place, Recipe recipe, Values to, Coded from) const override {
    if (to.dtype != DType::f32) detail::refuse("dequantize gives fp32, not ", name_of(to.dtype));
    with_view(recipe, [&](auto view) {
      keel::dequantize(backend_at(place), at_address<float>(to.address), view(from),
                       {to.rows, to.cols});
    });
  }

  void advance(std::uintptr_t place, detail::AdvanceHistory const& task) const override {
    detail::Device<B>(backend_at(place)).decide(task, 0);
  }
};

}  // namespace keel::python
