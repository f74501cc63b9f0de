#pragma once

#include <nlohmann/json.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/core/detail/error.hpp>

namespace keel::detail {

inline constexpr std::size_t max_header_bytes = 100'000'000;
inline constexpr std::size_t max_tensor_rank = 64;

/// Text from a file, quoted and cut to a length that suits a message.
inline std::string excerpt(std::string_view text) {
  return concat("'", text.substr(0, 200), text.size() > 200 ? "...'" : "'");
}

struct HeaderEntry {
  std::optional<std::string> dtype;
  std::optional<std::vector<std::int64_t>> shape;
  std::optional<std::vector<std::int64_t>> offsets;
};

/// Holds a safetensors header to its grammar as it is parsed. No tree is built, so the first value
/// that is out of place ends the parse. As in the reference reader, an entry may have other fields.
class HeaderParser {
 public:
  std::map<std::string, HeaderEntry, std::less<>> entries;
  std::map<std::string, std::string, std::less<>> metadata;

  HeaderParser(std::string_view path, std::string_view text) : path_(path) {
    std::size_t const first = text.find_first_not_of(" \t\r\n");
    if (first == std::string_view::npos || text[first] != '{') fail("it does not start with '{'");
    // The JSON library would take this for the end, and pass over what follows.
    if (auto const at = text.find('\0'); at != std::string_view::npos) {
      fail("it has a zero byte at offset ", at);
    }
    nlohmann::json::sax_parse(text.begin(), text.end(), this);
  }

  // The events of nlohmann's SAX interface.

  bool start_object(std::size_t /*size*/) {
    if (ignoring(1)) return true;
    if (state_ == State::start) {
      state_ = State::top;
    } else if (state_ == State::top) {
      state_ = name_ == metadata_key ? State::metadata : State::tensor;
    } else {
      misplaced("an object");
    }
    return true;
  }

  bool end_object() {
    if (ignoring(-1)) return true;
    state_ = State::top;
    return true;
  }

  bool key(std::string& text) {
    if (state_ == State::ignored) return true;
    if (state_ == State::top) {
      name_ = text;
      field_.clear();
      bool const repeated = name_ == metadata_key ? std::exchange(has_metadata_, true)
                                                  : !entries.try_emplace(name_).second;
      if (repeated) fail("the key ", excerpt(name_), " appears twice");
      return true;
    }
    field_ = text;
    if (state_ == State::metadata ? metadata.contains(field_) : has_field()) {
      fail("the key ", excerpt(field_), " appears twice in ", excerpt(name_));
    }
    return true;
  }

  bool string(std::string& text) {
    if (ignoring(0)) return true;
    if (state_ == State::metadata) {
      metadata.emplace(field_, text);
    } else if (state_ == State::tensor && field_ == "dtype") {
      entries[name_].dtype = text;
    } else {
      misplaced("the string " + excerpt(text));
    }
    return true;
  }

  bool start_array(std::size_t /*size*/) {
    if (ignoring(1)) return true;
    if (state_ != State::tensor || field_ == "dtype") misplaced("a list");
    HeaderEntry& entry = entries[name_];
    list_ = &(field_ == "shape" ? entry.shape : entry.offsets).emplace();
    state_ = State::list;
    return true;
  }

  bool end_array() {
    if (ignoring(-1)) return true;
    state_ = State::tensor;
    return true;
  }

  bool number_unsigned(std::uint64_t value) {
    if (ignoring(0)) return true;
    if (state_ != State::list || value > (std::numeric_limits<std::int64_t>::max)()) {
      misplaced("the number " + std::to_string(value));
    }
    if (list_->size() == max_tensor_rank) {
      fail(excerpt(field_), " of ", excerpt(name_), " has more than ", max_tensor_rank, " numbers");
    }
    list_->push_back(static_cast<std::int64_t>(value));
    return true;
  }

  /// The reference reader takes null for no metadata, and some writers rely on that.
  bool null() {
    if (ignoring(0)) return true;
    if (state_ != State::top || name_ != metadata_key) misplaced("null");
    return true;
  }

  bool number_integer(std::int64_t value) {
    return ignoring(0) || misplaced(concat("the number ", value));
  }
  bool number_float(double /*value*/, std::string const& text) {
    return ignoring(0) || misplaced("the number " + excerpt(text));
  }
  bool boolean(bool value) { return ignoring(0) || misplaced(value ? "true" : "false"); }
  bool binary(nlohmann::json::binary_t& /*value*/) const { misplaced("binary data"); }

  bool parse_error(std::size_t /*position*/, std::string const& /*token*/,
                   nlohmann::json::exception const& error) const {
    fail("it is not valid JSON: ", excerpt(error.what()));
  }

 private:
  enum class State : std::uint8_t { start, top, metadata, tensor, list, ignored };

  static constexpr int max_ignored_depth = 128;
  static constexpr std::string_view metadata_key = "__metadata__";

  bool has_field() {
    HeaderEntry const& entry = entries[name_];
    if (field_ == "dtype") return entry.dtype.has_value();
    if (field_ == "shape") return entry.shape.has_value();
    if (field_ == "data_offsets") return entry.offsets.has_value();
    state_ = State::ignored;
    return false;
  }

  /// Whether an event belongs to the value of an unknown field. `nesting` is what it adds to that.
  bool ignoring(int nesting) {
    if (state_ != State::ignored) return false;
    ignored_depth_ += nesting;
    if (ignored_depth_ > max_ignored_depth)
      fail(excerpt(field_), " of ", excerpt(name_), " nests deeper than the limit of ",
           max_ignored_depth, " levels");
    if (ignored_depth_ == 0) state_ = State::tensor;
    return true;
  }

  [[noreturn]] bool misplaced(std::string const& found) const {
    if (state_ == State::top) fail(excerpt(name_), " must be an object, but is ", found);
    bool const text = state_ == State::metadata || field_ == "dtype";
    fail(excerpt(field_), " of ", excerpt(name_), " must be ",
         text ? "a string" : "a list of integers from 0 to 2^63 - 1", ", but holds ", found);
  }

  template <Printable... Parts>
  [[noreturn]] void fail(Parts const&... parts) const {
    refuse("'", path_, "' has a bad safetensors header: ", parts...);
  }

  std::string_view path_;
  State state_ = State::start;
  std::string name_;
  std::string field_;
  std::vector<std::int64_t>* list_ = nullptr;
  int ignored_depth_ = 0;
  bool has_metadata_ = false;
};

}  // namespace keel::detail
