#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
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

  /// A query sees the last `size` keys, counting its own, and the `ahead` keys that follow it.
  /// With none ahead it is causal.
  /// @throws std::invalid_argument if `size` is less than 1, or `ahead` is negative.
  [[nodiscard]] static Mask sliding_window(std::int64_t size, std::int64_t ahead = 0) {
    detail::check_at_least("a sliding window's size", size, 1);
    detail::check_at_least("a sliding window's keys ahead", ahead, 0);
    auto const capped = [](std::int64_t keys) {
      return static_cast<int>(detail::least(keys, std::int64_t{detail::Reach::unlimited}));
    };
    Mask mask;
    mask.window_ = detail::Reach{capped(size - 1), capped(ahead)};
    return mask;
  }

  /// A query sees its own document, in both directions unless `causal` is added.
  ///
  /// Document d holds the positions from `offsets[d]` up to `offsets[d + 1]`, counting through all
  /// samples and their padding. So the offsets run from 0 to batch * keys and never fall. A
  /// document may be empty, and one that crosses the end of a sample is cut in two there.
  [[nodiscard]] static Mask documents(std::span<std::int32_t const> offsets) {
    Mask mask;
    mask.documents_ = offsets;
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
    if (b.window_) {
      detail::Reach const own = a.window_.value_or(detail::Reach{});
      a.window_ = detail::Reach{detail::least(own.behind, b.window_->behind),
                                detail::least(own.ahead, b.window_->ahead)};
    }
    take(a.documents_, b.documents_, "documents");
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
  std::optional<detail::Reach> window_;
  Counts documents_;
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
    bool const local = mask.window_ || mask.documents_;
    if ((mask.causal_ || local) && shape.queries > shape.keys) {
      char const* const kind = mask.causal_   ? "is causal"
                               : mask.window_ ? "has a window"
                                              : "has documents";
      refuse(call.function(), "'s mask ", kind, ", but there are ", shape.queries,
             " queries for only ", shape.keys, " keys");
    }
    KeyMask fitted{.heads = shape.heads,
                   .queries = shape.queries,
                   .keys = static_cast<int>(shape.keys),
                   .causal = mask.causal_,
                   .local = local,
                   .window = mask.window_.value_or(Reach{}),
                   .documents = documents(call, mask.documents_, shape),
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

  template <LayerBackend B>
  static DocumentOffsets documents(LayerCall<B>& call, Mask::Counts const& given,
                                   AttentionShape shape) {
    if (!given) return {};
    std::span<std::int32_t const> const offsets = *given;
    std::int64_t const tokens = call.count({shape.batch, shape.keys});
    std::int64_t const count = std::ssize(offsets) - 1;
    if (greatest(tokens, count) > std::numeric_limits<std::int32_t>::max()) {
      refuse(call.function(), " takes fewer than 2^31 packed tokens and documents, not ", tokens,
             " and ", count);
    }
    auto const refuse_ends = [&](auto const&... found) {
      refuse(call.function(), "'s document offsets must run from 0 to batch * keys, which is ",
             tokens, ", but ", found...);
    };
    if (count < (tokens > 0 ? 1 : 0)) refuse_ends("their number is ", offsets.size());
    call.check().uses("document offsets", offsets.data(), count + 1, sizeof(std::int32_t), false);
    if constexpr (RowLoop<B>::on_host) {  // As for the counts.
      if (offsets.front() != 0 || offsets.back() != tokens) {
        refuse_ends("run from ", offsets.front(), " to ", offsets.back());
      }
      for (std::size_t i = 1; i < offsets.size(); ++i) {
        if (offsets[i] < offsets[i - 1]) {
          refuse(call.function(), "'s document offsets fall from ", offsets[i - 1], " to ",
                 offsets[i], " at index ", i);
        }
      }
    }
    return {offsets.data(), static_cast<int>(count), static_cast<int>(tokens)};
  }
};

}  // namespace detail
}  // namespace keel
