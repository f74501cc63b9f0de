#include "int8_slot.hpp"

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <span>

#include <keel/cpu/detail/scalar_host.hpp>
#include <keel/train/detail/state/int8_values.hpp>

#include "address.hpp"
#include "rule.hpp"

namespace keel::python {
namespace {

constexpr std::size_t part_size = 128 * std::size_t{detail::block_size};

/// Visits the slot in parts that stay in the cache, each with its start and its length.
template <std::invocable<detail::Int8Values&, std::size_t, std::size_t> Visit>
void for_each_part(Int8Slot const& slot, Visit visit) {
  detail::TypedArray array{at_address(slot.codes),
                           DType::bf16,
                           {at_address<std::uint16_t>(slot.scales),
                            detail::Int8Slots<AnyRule>::code(slot.slot), 0, slot.count}};
  auto const count = static_cast<std::size_t>(slot.count);
  for (std::size_t first = 0; first < count; first += part_size) {
    std::size_t const length = std::min(count - first, part_size);
    detail::Int8Values part(detail::HostDevice{}, array, length);
    visit(part, first, length);
    array.advance(static_cast<std::int64_t>(length));
  }
}

}  // namespace

void Int8Slot::read(std::uintptr_t bf16_values) const {
  auto* const to = at_address<bfloat16>(bf16_values);
  std::array<float, part_size> wide;
  for_each_part(*this, [&](detail::Int8Values& part, std::size_t first, std::size_t length) {
    auto const values = std::span(wide).first(length);
    part.read(values);
    std::ranges::transform(values, to + first, [](float value) { return bfloat16(value); });
  });
}

void Int8Slot::write(std::uintptr_t fp32_values) const {
  auto const* const from = at_address<float const>(fp32_values);
  for_each_part(*this, [&](detail::Int8Values& part, std::size_t first, std::size_t length) {
    part.write(detail::HostDevice{}, {from + first, length});
  });
}

}  // namespace keel::python
