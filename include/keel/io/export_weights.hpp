#pragma once

// Writes a run's weights as one file. It needs nlohmann/json and POSIX: link keel::safetensors.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <keel/io/detail/file/json_file.hpp>
#include <keel/io/detail/safetensors/layout.hpp>
#include <keel/io/detail/safetensors/quantizer.hpp>
#include <keel/io/together.hpp>
#include <keel/train/detail/state/run_values.hpp>

namespace keel {

/// Settings of `export_weights`.
struct ExportOptions {
  DType dtype = DType::f32;  ///< Of all that is not quantized. fp32 is the masters' precision.
  /// A tensor's name in the file is `prefix`, then what `rename` makes of its name in the program.
  std::string prefix = {};
  std::function<std::string(std::string_view)> rename = {};  ///< Empty to keep the names.
  /// For tensors of two or more dimensions, with blocks along the last.
  ExportQuantization quantization = ExportQuantization::none;
  /// Chooses among those by their names in the program. Empty for all.
  std::function<bool(std::string_view)> should_quantize = {};
  bool average = false;  ///< Writes the `WeightAverage` in place of the weights that have one.
};

namespace detail::disk {

/// Blocks travel to rank 0, because not every shared file system lets ranks write to one file.
class WeightsWriter {
 public:
  WeightsWriter(RunState& state, ExportOptions const& options) : state_(state), options_(options) {}

  void write(Path const& path) {
    state_.require_values("export_weights");
    if (options_.average) require_average(state_.has_average(), "the option average");
    auto const lists = gather(state_, [&] { return to_text(own_entries()); });
    Path const partial = partial_of(path);
    std::error_code ignored;
    try {
      together(state_, [&] {
        std::string const header = place(lists);
        if (state_.rank() != 0) return;
        if (!path.has_filename() || std::filesystem::is_directory(path))
          fail_to("export weights to", path, EISDIR);
        make_folder(path.parent_path());
        remove_leftovers(path);
        file_ = std::make_unique<File>(File::create(partial));
        file_->write(0, bytes_of(header));
        write_tensor_scales();
      });
      for (int sender = 0; sender < state_.world(); ++sender)
        sender == state_.rank() ? send() : receive(sender);
      together(state_, [&] {
        if (error_) std::rethrow_exception(error_);
      });
      together(state_, [&] {
        if (!file_) return;
        file_->sync();
        commit(partial, path);
      });
    } catch (...) {
      if (file_) std::filesystem::remove(partial, ignored);
      throw;
    }
  }

 private:
  /// Where a block goes in the file. One of no bytes ends a rank's turn.
  struct Label {
    std::int64_t position = 0;
    std::size_t bytes = 0;
  };

  struct Block {
    std::int64_t position = 0;
    std::span<std::byte> bytes;
  };

  /// Removes what killed exports to the same path have left.
  static void remove_leftovers(Path const& path) {
    namespace fs = std::filesystem;
    std::error_code error;
    for (fs::directory_iterator at(path.parent_path() / ".", error), end; at != end;
         at.increment(error)) {
      if (!is_partial_of(at->path().filename().string(), path.filename().string())) continue;
      if (is_left_over(at->path())) fs::remove(at->path(), error);
    }
  }

  [[nodiscard]] bool exports(Tensor const& tensor) const {
    return !state_.ranks_differ() || !tensor.options.replicated ||
           tensor.options.counted_on == state_.rank();
  }

  [[nodiscard]] bool sends(TensorSlice const& slice) const {
    bool const common = slice.everywhere && !state_.ranks_differ();
    return (!common || state_.rank() == 0) && exports(state_.tensors().all()[slice.tensor]);
  }

  [[nodiscard]] bool quantizes(Tensor const& tensor) const {
    return quantizer_ && tensor.shape.dims.size() > 1 &&
           (!options_.should_quantize || options_.should_quantize(tensor.name));
  }

  /// The tensors that this rank names, and the largest magnitudes that it has of quantized ones.
  Json own_entries() {
    if (options_.quantization != ExportQuantization::none)
      quantizer_ = std::make_unique<Quantizer>(options_.quantization);
    slices_ = state_.slices();
    std::erase_if(slices_, [&](TensorSlice const& slice) { return !sends(slice); });
    for (TensorSlice& slice : slices_) {
      if (!options_.average || slice.average.data == nullptr) continue;
      slice.weights = slice.average;
      slice.master = {};
      slice.codec = {};
    }
    Json list = Json::array();
    for (Tensor const& tensor : state_.tensors().all()) {
      names_.push_back(options_.prefix +
                       (options_.rename ? options_.rename(tensor.name) : tensor.name));
      quantized_.push_back(quantizes(tensor));
      if (exports(tensor) && (state_.rank() == 0 || state_.ranks_differ())) {
        list.push_back(
            Json::array({require_utf8(names_.back()), tensor.shape.dims, bool{quantized_.back()}}));
      }
    }
    Json peaks = Json::array();
    for (TensorSlice const& slice : slices_) {
      if (quantized_[slice.tensor])
        peaks.push_back(Json::array({require_utf8(names_[slice.tensor]), measure(slice)}));
    }
    return Json::array({list, peaks});
  }

  std::uint32_t measure(TensorSlice const& slice) {
    std::uint32_t amax = 0;
    slice.for_each_part([&](TensorSlice const& part) {
      values_.resize(static_cast<std::size_t>(part.count));
      read_weights(state_, part, values_);
      amax = (std::max)(amax, largest_magnitude(values_));
      if (amax < infinity_bits) return;
      auto const bad = std::ranges::find_if(
          values_, [](float value) { return magnitude_bits(value) >= infinity_bits; });
      refuse("'", state_.tensors().all()[part.tensor].name, "' has ", *bad, " at index ",
             part.offset + (bad - values_.begin()),
             ", which cannot be quantized; see the option should_quantize");
    });
    return amax;
  }

  std::string place(std::vector<std::string> const& lists) {
    std::vector<Entry> entries;
    for (std::string const& text : lists) {
      Json const list = from_text(text);
      for (Json const& row : list[0]) {
        Entry entry{row[0].get<std::string>(), stored_name(options_.dtype),
                    row[1].get<std::vector<std::int64_t>>()};
        if (row[2].get<bool>() && quantizer_) {
          quantizer_->add_entries(entries, entry.name, entry.shape);
          peaks_.try_emplace(entry.name, 0);
        } else {
          entries.push_back(std::move(entry));
        }
      }
      for (Json const& row : list[1]) {
        std::uint32_t& peak = peaks_[row[0].get<std::string>()];
        peak = (std::max)(peak, row[1].get<std::uint32_t>());
      }
    }
    if (quantizer_ && !options_.should_quantize && peaks_.empty())
      refuse(
          "no tensor has two dimensions or more, so none would be quantized; give Parameters their "
          "shapes");
    if (!quantizer_ && options_.should_quantize)
      refuse("the option should_quantize is given, but quantization is none");
    std::ranges::stable_sort(entries, std::greater{},
                             [](Entry const& entry) { return stored_bits(entry.dtype); });
    std::string header = lay_out(entries);
    for (Entry const& entry : entries) positions_[entry.name] = entry.position;
    return header;
  }

  void write_tensor_scales() {
    if (!quantizer_ || quantizer_->tensor_scale_suffix == nullptr) return;
    for (auto const& [name, peak] : peaks_) {
      float const inverse = quantizer_->tensor_scale(peak).inverse;
      file_->write(positions_.at(name + quantizer_->tensor_scale_suffix),
                   std::as_bytes(std::span(&inverse, 1)));
    }
  }

  /// A rank that has failed still takes its part in every broadcast.
  void attempt(std::function<void()> const& action) {
    try {
      if (!error_) action();
    } catch (std::exception const&) {
      error_ = std::current_exception();
    }
  }

  void send() {
    for (TensorSlice const& slice : slices_) {
      slice.for_each_part([&](TensorSlice const& part) {
        std::vector<Block> blocks;
        attempt([&] {
          values_.resize(static_cast<std::size_t>(part.count));
          blocks = quantized_[part.tensor] ? quantized(part) : narrowed(part);
          for (Block const& block : blocks) {
            if (file_) file_->write(block.position, block.bytes);
          }
        });
        if (state_.rank() == 0) return;
        for (Block const& block : blocks) {
          pass({block.position, block.bytes.size()}, state_.rank());
          state_.broadcast(block.bytes, state_.rank());
        }
      });
    }
    if (state_.rank() != 0) pass({}, state_.rank());
  }

  std::vector<Block> narrowed(TensorSlice const& part) {
    // Rounding a master again could break a tie the other way than the model's weight did.
    bool const as_stored = part.codec && options_.dtype == part.weights.type;
    as_stored ? read_array(state_, part, part.weights, values_)
              : read_weights(state_, part, values_);
    check_range(part, values_);
    std::size_t const size = encode(options_.dtype, values_).size();
    return {{positions_.at(names_[part.tensor]) + part.offset * size_of(options_.dtype),
             std::as_writable_bytes(std::span(values_)).first(size)}};
  }

  /// Slices are cut between blocks, so each rank can scale its own.
  std::vector<Block> quantized(TensorSlice const& part) {
    std::string const& name = names_[part.tensor];
    read_weights(state_, part, values_);
    encoded_ = quantizer_->encode(values_, quantizer_->tensor_scale(peaks_.at(name)));
    std::vector<Block> blocks{
        {positions_.at(name) + part.offset * stored_bits(quantizer_->code_type) / 8,
         encoded_.codes}};
    if (!encoded_.block_scales.empty()) {
      blocks.push_back({positions_.at(name + "_scale") + part.offset / quantizer_->block,
                        encoded_.block_scales});
    }
    return blocks;
  }

  void receive(int sender) {
    if (sender == 0) return;
    std::vector<std::byte> bytes;
    for (Label label; (label = pass({}, sender)).bytes > 0;) {
      bytes.resize(label.bytes);
      state_.broadcast(bytes, sender);
      if (file_) attempt([&] { file_->write(label.position, bytes); });
    }
  }

  Label pass(Label label, int sender) {
    state_.broadcast(std::as_writable_bytes(std::span(&label, 1)), sender);
    return label;
  }

  void check_range(TensorSlice const& part, std::span<float const> values) const {
    if (all_fit(options_.dtype, values)) return;
    for (std::int64_t index = part.offset; float const value : values) {
      if (saturates(value, options_.dtype)) {
        refuse("'", state_.tensors().all()[part.tensor].name, "' has ", value, " at index ", index,
               ", which ", name_of(options_.dtype), " cannot hold; export it in a wider type");
      }
      ++index;
    }
  }

  RunState& state_;
  ExportOptions const& options_;
  std::unique_ptr<Quantizer> quantizer_;
  std::vector<TensorSlice> slices_;  ///< Those that this rank sends.
  std::vector<std::string> names_;
  std::vector<bool> quantized_;
  std::map<std::string, std::uint32_t> peaks_;  ///< Each quantized tensor's largest magnitude.
  std::vector<float> values_;
  Quantizer::Encoded encoded_;
  std::map<std::string, std::int64_t> positions_;
  std::unique_ptr<File> file_;  ///< On rank 0.
  std::exception_ptr error_;
};

}  // namespace detail::disk

/// Collective. Rank 0 writes every tensor whole into one safetensors file, a block at a time. The
/// file appears whole or not at all, whoever else writes to it. A tied tensor is written once,
/// under its first name.
/// @throws std::system_error if it cannot be written, and std::invalid_argument for a repeated
/// name, a value that its type cannot hold, or rows that are not whole blocks; on every rank.
template <Checkpointable Run>
void export_weights(Run& run, std::filesystem::path const& path,
                    ExportOptions const& options = {}) {
  auto const state = run_state(run);
  detail::disk::WeightsWriter(*state, options).write(path);
}

}  // namespace keel
