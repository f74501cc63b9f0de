#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include <keel/core/parameters.hpp>

namespace keel::detail {

/// The part of a tensor that lies in some range of a bucket. It starts on one of the tensor's
/// chunks.
struct Piece {
  std::size_t tensor;
  std::int64_t offset;  ///< In the tensor.
  std::int64_t count;
  std::int64_t place;  ///< In the bucket.
};

/// What one collective moves: a slice of equal size for each rank.
struct Bucket {
  std::size_t strip;
  std::int64_t start;  ///< In the strip.
  std::int64_t shard_size;
  std::vector<Piece> pieces;
};

/// The arrays in which weights are held.
enum class Form : std::uint8_t { weights, fp8_codes, block_scales };

inline constexpr std::array all_forms{Form::weights, Form::fp8_codes, Form::block_scales};
inline constexpr std::array copy_forms{Form::fp8_codes, Form::block_scales};

template <std::semiregular T>
struct ByForm {
  std::array<T, all_forms.size()> items{};

  T& operator[](Form form) { return items[static_cast<std::size_t>(form)]; }
  T const& operator[](Form form) const { return items[static_cast<std::size_t>(form)]; }
};

/// A unit's tensors of one kind, end to end in a padded array, which is cut into buckets.
struct Strip {
  std::size_t unit;
  DType weight_type;
  DType grad_type;
  bool frozen;
  bool borrowed;
  Fp8Copy fp8;
  std::vector<std::size_t> tensors = {};
  std::size_t first_bucket = 0;
  std::size_t end_bucket = 0;
  std::int64_t size = 0;
  ByForm<std::int64_t> offsets = {};  ///< Bytes into the buffers that are lent to its unit.
  std::int64_t grad_offset = 0;

  /// What a block of elements takes, or 0 for a form that it lacks.
  [[nodiscard]] std::int64_t block_bytes(Form form) const {
    if (form == Form::weights) return block_size * size_of(weight_type);
    if (form == Form::fp8_codes) return fp8 != Fp8Copy::none ? block_size : 0;
    return fp8 == Fp8Copy::mxfp8 ? 1 : 0;
  }

  /// Whether the model reads that form, so that it is gathered. One scale serves a transposed copy
  /// too, so such codes replace their weights.
  [[nodiscard]] bool lends(Form form) const {
    return form == Form::weights ? borrowed || fp8 != Fp8Copy::per_tensor : block_bytes(form) > 0;
  }
};

struct Unit {
  std::string name;
  std::vector<std::size_t> strips = {};
  std::int64_t weight_bytes = 0;
  std::int64_t grad_bytes = 0;
};

struct Placement {
  std::size_t strip = 0;
  std::int64_t position = 0;
};

/// Says which rank owns each chunk. It is the same on every rank, and takes time in proportion to
/// the tensors and buckets, whatever the world size. Unit 0 is the root.
class ShardLayout {
 public:
  ShardLayout(TensorList const& tensors, int world, std::int64_t bucket_elements)
      : world_(world),
        full_shard_(greatest<std::int64_t>(bucket_elements / world / chunk_size, 1) * chunk_size),
        placements_(tensors.all().size()) {
    group(tensors);
    for (std::size_t strip = 0; strip < strips_.size(); ++strip) cut(strip, tensors.all());
  }

  [[nodiscard]] std::vector<Unit> const& units() const { return units_; }
  [[nodiscard]] std::vector<Strip> const& strips() const { return strips_; }
  [[nodiscard]] std::vector<Bucket> const& buckets() const { return buckets_; }
  [[nodiscard]] Placement placement(std::size_t tensor) const { return placements_[tensor]; }

  [[nodiscard]] std::size_t unit_named(std::string_view name) const {
    auto const found = unit_numbers_.find(name);
    if (found == unit_numbers_.end()) refuse("there is no unit named '", name, "'");
    return found->second;
  }

  /// The pieces in a rank's slice.
  [[nodiscard]] static std::vector<Piece> owned(Bucket const& bucket, int rank) {
    std::vector<Piece> pieces;
    for (Piece const& piece : bucket.pieces)
      clip(piece, rank * bucket.shard_size, bucket.shard_size, pieces);
    return pieces;
  }

 private:
  /// Tensors start at a multiple of this many elements, which suits any matrix library.
  static constexpr std::int64_t alignment = 64;

  static void clip(Piece piece, std::int64_t from, std::int64_t size, std::vector<Piece>& pieces) {
    std::int64_t const begin = greatest(piece.place, from);
    std::int64_t const end = least(piece.place + piece.count, from + size);
    if (begin < end)
      pieces.push_back({piece.tensor, piece.offset + begin - piece.place, end - begin, begin});
  }

  void group(TensorList const& tensors) {
    std::map<std::tuple<std::size_t, DType, DType, bool, bool, Fp8Copy>, std::size_t> strip_numbers;
    for (std::size_t i = 0; i < tensors.all().size(); ++i) {
      Tensor const& t = tensors.all()[i];
      std::string const name = t.declared ? t.options.unit : "";
      std::size_t const unit = unit_numbers_.try_emplace(name, units_.size()).first->second;
      if (unit == units_.size()) units_.push_back({name});
      auto const key = std::tuple(unit, t.weight_type, t.grad_type, t.options.frozen, !t.declared,
                                  t.options.fp8);
      std::size_t const strip = strip_numbers.try_emplace(key, strips_.size()).first->second;
      if (strip == strips_.size()) {
        strips_.push_back(
            {unit, t.weight_type, t.grad_type, t.options.frozen, !t.declared, t.options.fp8});
        units_[unit].strips.push_back(strip);
      }
      placements_[i].strip = strip;
      // A frozen tensor that the user holds never moves.
      if (t.count > 0 && (t.declared || !t.options.frozen)) strips_[strip].tensors.push_back(i);
    }
  }

  /// A strip's tensors that are still to be placed, and the end of those that have been.
  struct Cursor {
    std::size_t next = 0;
    std::int64_t end = 0;
  };

  /// Places the tensors that can start in a bucket. One that would cross into the next slice is
  /// moved up, by less than a chunk, so that it crosses between two of its chunks.
  Cursor fill(Strip const& strip, std::vector<Tensor> const& tensors, Cursor at,
              std::int64_t shard_size) {
    for (; at.next < strip.tensors.size(); ++at.next) {
      std::size_t const tensor = strip.tensors[at.next];
      std::int64_t position = greatest(ceil_div(at.end, alignment) * alignment, strip.size);
      std::int64_t const room = shard_size - (position - strip.size) % shard_size;
      if (tensors[tensor].count > room) position += room % chunk_size;
      if (position >= strip.size + world_ * shard_size) break;
      placements_[tensor].position = position;
      at.end = position + tensors[tensor].count;
    }
    return at;
  }

  /// The smallest slice with which all that is left fits one bucket, or else a full one.
  std::int64_t choose_shard_size(Strip const& strip, std::vector<Tensor> const& tensors,
                                 Cursor at) {
    auto left = greatest<std::int64_t>(at.end - strip.size, 0);
    std::int64_t largest = left;
    for (std::size_t i = at.next; i < strip.tensors.size() && left < world_ * full_shard_; ++i) {
      left += tensors[strip.tensors[i]].count;
      largest = greatest(largest, tensors[strip.tensors[i]].count);
    }
    // A slice is a number of chunks, unless it is large enough for any tensor to lie whole in it.
    std::int64_t shard_size = greatest(ceil_div(left, world_), least(largest, chunk_size));
    while (true) {
      std::int64_t const step = shard_size < chunk_size ? alignment : chunk_size;
      shard_size = ceil_div(shard_size, step) * step;
      if (shard_size >= full_shard_) return full_shard_;
      Cursor const after = fill(strip, tensors, at, shard_size);
      if (after.next == strip.tensors.size() && after.end <= strip.size + world_ * shard_size)
        return shard_size;
      ++shard_size;
    }
  }

  void cut(std::size_t number, std::vector<Tensor> const& tensors) {
    Strip& strip = strips_[number];
    strip.first_bucket = buckets_.size();
    for (Cursor at; at.next < strip.tensors.size() || at.end > strip.size;) {
      Bucket bucket{number, strip.size, choose_shard_size(strip, tensors, at), {}};
      std::size_t const first = at.next > 0 ? at.next - 1 : 0;  // It may run on into this bucket.
      at = fill(strip, tensors, at, bucket.shard_size);
      for (std::size_t i = first; i < at.next; ++i) {
        std::size_t const tensor = strip.tensors[i];
        clip({tensor, 0, tensors[tensor].count, placements_[tensor].position - strip.size}, 0,
             world_ * bucket.shard_size, bucket.pieces);
      }
      strip.size += world_ * bucket.shard_size;
      buckets_.push_back(std::move(bucket));
    }
    strip.end_bucket = buckets_.size();

    if (strip.borrowed) return;
    Unit& unit = units_[strip.unit];
    for (Form const form : all_forms) {
      if (!strip.lends(form)) continue;
      strip.offsets[form] = unit.weight_bytes;
      constexpr std::int64_t line = 2 * alignment;  // What that many weights take, at least.
      unit.weight_bytes += ceil_div(strip.size / block_size * strip.block_bytes(form), line) * line;
    }
    strip.grad_offset = unit.grad_bytes;
    if (!strip.frozen) unit.grad_bytes += strip.size * size_of(strip.grad_type);
  }

  int world_;
  std::int64_t full_shard_;
  std::vector<Unit> units_{Unit{}};
  std::map<std::string, std::size_t, std::less<>> unit_numbers_{{"", 0}};
  std::vector<Strip> strips_;
  std::vector<Bucket> buckets_;
  std::vector<Placement> placements_;
};

}  // namespace keel::detail
