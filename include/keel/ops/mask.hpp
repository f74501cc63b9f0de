#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include <keel/math/detail/layers/key_mask.hpp>
#include <keel/ops/detail/layer_call.hpp>

namespace keel {

/// Dense, row-major attention scores. The queries are the last `queries` of the `keys` positions.
struct AttentionShape {
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
};

namespace detail {
struct MaskCheck;
}  // namespace detail

/// Which keys each query may see. `a & b` keeps what both keep.
///
/// It has no default, so it cannot be left out. Its arrays are borrowed, and lie in the back end's
/// memory.
class Mask {
 public:
  /// Keeps everything.
  [[nodiscard]] static Mask none() { return {}; }

  /// Query i sees the keys up to i + keys - queries, which is itself.
  [[nodiscard]] static Mask causal() {
    Mask mask;
    mask.causal_ = true;
    return mask;
  }

  /// Excludes the first `counts[b]` keys of sample b.
  [[nodiscard]] static Mask left_padding(std::span<std::int32_t const> counts) {
    Mask mask;
    mask.left_ = counts;
    return mask;
  }

  /// Excludes the last `counts[b]` keys of sample b.
  [[nodiscard]] static Mask right_padding(std::span<std::int32_t const> counts) {
    Mask mask;
    mask.right_ = counts;
    return mask;
  }

  /// Keeps the positions whose flag is not zero. `shape` is that of `flags`: the scores' own, or
  /// with 1 for any of batch, heads and queries.
  template <class Flag>
    requires std::same_as<Flag, bool> || std::same_as<Flag, std::uint8_t>
  [[nodiscard]] static Mask keep(Flag const* flags, AttentionShape shape) {
    Mask mask;
    mask.flags_ = Flags{reinterpret_cast<std::uint8_t const*>(flags), shape};
    return mask;
  }

  /// Keeps what both keep.
  /// @throws std::invalid_argument if both have an array of the same kind.
  [[nodiscard]] friend Mask operator&(Mask a, Mask const& b) {
    a.causal_ = a.causal_ || b.causal_;
    take(a.left_, b.left_, "left_padding");
    take(a.right_, b.right_, "right_padding");
    take(a.flags_, b.flags_, "keep");
    return a;
  }

 private:
  friend struct detail::MaskCheck;

  using Counts = std::optional<std::span<std::int32_t const>>;
  struct Flags {
    std::uint8_t const* data;
    AttentionShape shape;
  };

  Mask() = default;

  template <std::copyable Part>
  static void take(std::optional<Part>& own, std::optional<Part> const& other, char const* kind) {
    if (own && other) detail::refuse("a mask can have one Mask::", kind, ", but was given two");
    if (other) own = other;
  }

  bool causal_ = false;
  Counts left_;
  Counts right_;
  std::optional<Flags> flags_;
};

namespace detail {

inline Shape dims_of(AttentionShape shape) {
  return {shape.batch, shape.heads, shape.queries, shape.keys};
}

struct MaskCheck {
  /// Holds a mask against a shape that `call` has counted, and declares its arrays.
  template <LayerBackend B>
  static KeyMask fit(LayerCall<B>& call, Mask const& mask, AttentionShape shape) {
    if (mask.causal_ && shape.queries > shape.keys) {
      refuse(call.function(), "'s mask is causal, but there are ", shape.queries,
             " queries for only ", shape.keys, " keys");
    }
    KeyMask fitted{.heads = shape.heads,
                   .queries = shape.queries,
                   .keys = static_cast<int>(shape.keys),
                   .causal = mask.causal_,
                   .left = counts(call, "left padding", mask.left_, shape.batch),
                   .right = counts(call, "right padding", mask.right_, shape.batch)};
    if (!mask.flags_) return fitted;

    AttentionShape const own = mask.flags_->shape;
    auto const fits = [](std::int64_t size, std::int64_t full) {
      return size == full || size == 1;
    };
    if (own.keys != shape.keys || !fits(own.batch, shape.batch) || !fits(own.heads, shape.heads) ||
        !fits(own.queries, shape.queries)) {
      refuse(call.function(), "'s mask has the shape ", to_string(dims_of(own)),
             ", which does not fit ", to_string(dims_of(shape)));
    }
    std::int64_t const count = call.count(dims_of(own));
    call.check().uses("mask", mask.flags_->data, count, 1, false);
    if (count == 0) return fitted;
    fitted.flags = mask.flags_->data;
    fitted.query_stride = own.queries > 1 ? own.keys : 0;
    fitted.head_stride = own.heads > 1 ? own.queries * own.keys : 0;
    fitted.batch_stride = own.batch > 1 ? own.heads * own.queries * own.keys : 0;
    return fitted;
  }

 private:
  template <LayerBackend B>
  static std::int32_t const* counts(LayerCall<B>& call, std::string_view role,
                                    Mask::Counts const& given, std::int64_t batch) {
    if (!given) return nullptr;
    if (std::ssize(*given) != batch) {
      refuse(call.function(), "'s ", role, " has ", given->size(), " counts for a batch of ",
             batch);
    }
    call.check().uses(role, given->data(), batch, sizeof(std::int32_t), false);
    // Reading a device's counts would wait for it, so there the kernel answers with NaN.
    for (std::size_t i = 0; RowLoop<B>::on_host && i < given->size(); ++i) {
      if ((*given)[i] < 0) {
        refuse(call.function(), "'s ", role, " of sample ", i, " is negative: ", (*given)[i]);
      }
    }
    return given->data();
  }
};

}  // namespace detail
}  // namespace keel
