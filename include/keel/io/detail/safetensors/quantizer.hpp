#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <keel/io/detail/safetensors/layout.hpp>
#include <keel/io/export_quantization.hpp>
#include <keel/math/detail/casts/scalings.hpp>

namespace keel::detail::disk {

/// Gives what `keel::quantize` makes of a whole matrix, but a part at a time, wherever that lies.
class Quantizer {
 public:
  /// The bytes of a part.
  struct Encoded {
    std::vector<std::byte> codes;
    std::vector<std::byte> block_scales;
  };

  char const* code_type = "F8_E4M3";
  char const* block_scale_type = nullptr;      ///< Null if there are no blocks.
  char const* tensor_scale_suffix = "_scale";  ///< Null if the tensor has no scale of its own.
  std::int64_t block = 1;

  explicit Quantizer(ExportQuantization kind) {
    if (kind == ExportQuantization::fp8_e4m3) {
      use<TensorScaling<E4m3>>();
    } else if (kind == ExportQuantization::fp8_e5m2) {
      use<TensorScaling<E5m2>>();
      code_type = "F8_E5M2";
    } else if (kind == ExportQuantization::mxfp8) {
      use<MxScaling<E4m3>>();
      block_scale_type = "F8_E8M0";
      tensor_scale_suffix = nullptr;
    } else if (kind == ExportQuantization::nvfp4) {
      use<Nvfp4Scaling>();
      code_type = "F4";
      block_scale_type = "F8_E4M3";
      tensor_scale_suffix = "_scale_2";
    } else {
      refuse("ExportOptions.quantization is the unknown value ", static_cast<int>(kind));
    }
  }

  /// Adds a matrix's codes and scales to a file's entries.
  void add_entries(std::vector<Entry>& entries, std::string const& name, Shape shape) const {
    if (shape.dims.back() % block != 0) {
      refuse(excerpt(name), " has the shape ", to_string(shape),
             ", but its rows must be blocks of ", block, "; see the option should_quantize");
    }
    entries.push_back({name, code_type, shape});
    shape.dims.back() /= block;
    if (block_scale_type != nullptr) entries.push_back({name + "_scale", block_scale_type, shape});
    if (tensor_scale_suffix != nullptr)
      entries.push_back({name + tensor_scale_suffix, "F32", std::vector<std::int64_t>{}});
  }

  /// From the bits of the whole tensor's largest magnitude.
  [[nodiscard]] TensorScale tensor_scale(std::uint32_t amax) const { return tensor_scale_(amax); }

  /// @pre The values are finite, and whole blocks.
  [[nodiscard]] Encoded encode(std::span<float const> values, TensorScale whole) const {
    return encode_(values, whole);
  }

 private:
  template <Scaling S>
  void use() {
    block = greatest(S::block, 1);
    encode_ = encode_with<S>;
    if constexpr (HasTensorScale<S>) tensor_scale_ = S::tensor_scale;
  }

  template <Scaling S>
  static Encoded encode_with(std::span<float const> values, TensorScale whole) {
    constexpr std::size_t per_byte = codes_per_byte<typename S::Format>;
    Encoded out{std::vector<std::byte>(values.size() / per_byte), {}};
    float multiplier = whole.scale;
    for (std::size_t i = 0; i < values.size(); ++i) {
      if constexpr (HasScales<S>) {
        if (i % S::block == 0) {
          ScaleSettings const settings{whole.scale, whole.inverse, false};
          auto const stored =
              S::scale(Bits<Scalar>(largest_magnitude(values.subspan(i, S::block))), settings);
          out.block_scales.push_back(static_cast<std::byte>(stored.words.lane[0]));
          multiplier = S::multiplier(stored, settings).floats.lane[0];
        }
      }
      auto const code = SmallFloat<typename S::Format>::saturating(values[i] * multiplier);
      out.codes[i / per_byte] |= static_cast<std::byte>(code.bits << (i % per_byte * 4));
    }
    return out;
  }

  TensorScale (*tensor_scale_)(std::uint32_t) = [](std::uint32_t) { return TensorScale{1, 1}; };
  Encoded (*encode_)(std::span<float const>, TensorScale) = nullptr;
};

}  // namespace keel::detail::disk
