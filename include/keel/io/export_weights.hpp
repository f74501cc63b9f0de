#pragma once

// Writes a run's weights as one file. It needs nlohmann/json and POSIX: link keel::safetensors.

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
#include <keel/io/together.hpp>
#include <keel/train/detail/state/run_values.hpp>

namespace keel {

/// Settings of `export_weights`.
struct ExportOptions {
  DType dtype = DType::f32;  ///< Of every tensor in the file. fp32 is the masters' own precision.
  /// A tensor's name in the file is `prefix`, then what `rename` makes of its name in the program.
  std::string prefix = {};
  std::function<std::string(std::string_view)> rename = {};  ///< Empty to keep the names.
};

namespace detail::disk {

/// Blocks travel to rank 0, because not every shared file system lets ranks write to one file.
class WeightsWriter {
 public:
  WeightsWriter(RunState& state, ExportOptions const& options) : state_(state), options_(options) {}

  void write(Path const& path) {
    state_.require_values("export_weights");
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

  Json own_entries() {
    slices_ = state_.slices();
    Json list = Json::array();
    for (Tensor const& tensor : state_.tensors().all()) {
      names_.push_back(options_.prefix +
                       (options_.rename ? options_.rename(tensor.name) : tensor.name));
      if (exports(tensor) && (state_.rank() == 0 || state_.ranks_differ()))
        list.push_back(Json::array({require_utf8(names_.back()), tensor.shape.dims}));
    }
    return list;
  }

  std::string place(std::vector<std::string> const& lists) {
    std::vector<Entry> entries;
    for (std::string const& list : lists) {
      for (Json const& row : from_text(list)) {
        entries.push_back({row[0].get<std::string>(), stored_name(options_.dtype),
                           row[1].get<std::vector<std::int64_t>>()});
      }
    }
    std::string header = lay_out(entries);
    for (Entry const& entry : entries) positions_[entry.name] = entry.position;
    return header;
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
    int const rank = state_.rank();
    std::vector<float> values;
    for (TensorSlice const& slice : slices_) {
      bool const common = slice.everywhere && !state_.ranks_differ();
      if ((common && rank != 0) || !exports(state_.tensors().all()[slice.tensor])) continue;
      slice.for_each_part([&](TensorSlice const& part) {
        Label label;
        attempt([&] {
          values.resize(static_cast<std::size_t>(part.count));
          // Rounding a master again could break a tie the other way than the model's weight did.
          bool const as_stored = part.codec && options_.dtype == part.weights.type;
          as_stored ? read_array(state_, part, part.weights, values)
                    : read_weights(state_, part, values);
          check_range(part, values);
          auto const bytes = encode(options_.dtype, values);
          label = {positions_.at(names_[part.tensor]) + part.offset * size_of(options_.dtype),
                   bytes.size()};
          if (file_) file_->write(label.position, bytes);
        });
        if (rank == 0 || error_) return;
        pass(label, rank);
        state_.broadcast(std::as_writable_bytes(std::span(values)).first(label.bytes), rank);
      });
    }
    if (rank != 0) pass({}, rank);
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
  std::vector<TensorSlice> slices_;
  std::vector<std::string> names_;
  std::map<std::string, std::int64_t> positions_;
  std::unique_ptr<File> file_;  ///< On rank 0.
  std::exception_ptr error_;
};

}  // namespace detail::disk

/// Collective. Rank 0 writes every tensor whole into one safetensors file, a block at a time. The
/// file appears whole or not at all, whoever else writes to it. A tied tensor is written once,
/// under its first name.
/// @throws std::system_error if it cannot be written, and std::invalid_argument for a repeated name
/// or a value that `dtype` cannot hold; on every rank.
template <Checkpointable Run>
void export_weights(Run& run, std::filesystem::path const& path,
                    ExportOptions const& options = {}) {
  auto const state = run_state(run);
  detail::disk::WeightsWriter(*state, options).write(path);
}

}  // namespace keel
