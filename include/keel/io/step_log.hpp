#pragma once

#include <cerrno>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include <keel/core/explain.hpp>

namespace keel {
namespace detail {

/// The length of the UTF-8 sequence that starts `text`, or 0 if it is not a valid one.
inline std::size_t utf8_length(std::string_view text) {
  auto const byte = [&](std::size_t i) {
    return i < text.size() ? static_cast<unsigned char>(text[i]) : 0U;
  };
  unsigned const lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  std::size_t const length = 2U + (lead >= 0xe0 ? 1U : 0U) + (lead >= 0xf0 ? 1U : 0U);
  unsigned code = lead & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    if (byte(i) >> 6 != 2) return 0;
    code = code << 6 | (byte(i) & 0x3f);
  }
  bool const overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  return overlong || code > 0x10ffff || (code >= 0xd800 && code < 0xe000) ? 0 : length;
}

/// Any bytes as a JSON string. Those that are not UTF-8 become the replacement character.
inline std::string json_text(std::string_view text) {
  std::string json = "\"";
  for (std::size_t length = 0; !text.empty();
       text.remove_prefix(greatest<std::size_t>(length, 1))) {
    length = utf8_length(text);
    auto const first = static_cast<unsigned char>(text[0]);
    if (length == 0) {
      json += "\\ufffd";
    } else if (first < 0x20) {
      json += concat("\\u00", first / 16) + "0123456789abcdef"[first % 16];
    } else {
      json.append(first == '"' || first == '\\' ? "\\" : "").append(text.substr(0, length));
    }
  }
  return json + '"';
}

/// JSON has no infinity or NaN.
template <std::floating_point T>
std::string json_number(T value) {
  return is_finite(value) ? concat(value) : "null";
}

}  // namespace detail

/// A number of the user's own for a line of the log, such as tokens a second.
using Metric = std::pair<std::string_view, double>;

/// A report as one JSON object on one line. Keys for what did not happen are left out.
inline std::string to_json(StepReport const& r, std::initializer_list<Metric> metrics = {}) {
  using detail::concat, detail::json_number, detail::json_text;
  std::string line = concat("{\"step\": ", r.attempts);
  auto const add = [&](std::string_view key, std::string const& value) {
    line += concat(", ", json_text(key), ": ", value);
  };
  add("loss", r.has_loss ? json_number(r.loss) : "null");
  add("grad_norm", json_number(r.grad_norm));
  add("loss_scale", json_number(double{r.loss_scale}));
  add("lr", json_number(r.lr));
  add("applied", r.applied() ? "true" : "false");
  add("updates", concat(r.updates));
  if (r.samples > 0) line += concat(", \"samples\": ", r.samples, ", \"tokens\": ", r.tokens);
  if (r.weight > 0 && r.weight != static_cast<double>(r.tokens))
    add("weight", json_number(r.weight));
  if (r.missing_samples > 0) add("missing_samples", concat(r.missing_samples));
  if (r.zero_rate) add("zero_rate", "true");
  if (r.cause != Cause::none) add("cause", json_text(name_of(r.cause)));
  if (r.action != Action::none) add("action", json_text(name_of(r.action)));
  if (r.action == Action::roll_back) add("restored_step", concat(r.restored_step));
  if (r.adopted) add("adopted", "true");
  if (r.fatal) add("fatal", "true");
  if (!r.tensor.empty()) add("tensor", json_text(r.tensor));
  if (r.index >= 0) add("index", concat(r.index));
  if (r.fp8_share > 0) add("fp8_share", json_number(r.fp8_share));
  if (!r.probe.empty()) add("probe", json_text(r.probe));
  if (r.rank >= 0) add("rank", concat(r.rank));
  if (r.micro_batch >= 0) add("micro_batch", concat(r.micro_batch));
  if (r.cause != Cause::none || r.adopted) add("message", json_text(to_string(r)));
  if (metrics.size() == 0) return line + '}';

  // In an object of their own, so that no name can clash with a key above.
  line += ", \"metrics\": {";
  for (auto const& [name, value] : metrics)
    line += concat(line.back() == '{' ? "" : ", ", json_text(name), ": ", json_number(value));
  return line + "}}";
}

/// Writes reports to a JSON Lines file, each as soon as it is given. Give it to one rank.
class StepLog {
 public:
  /// What becomes of a file that exists: `replace` empties it, and `append` adds to it.
  enum class Mode : std::uint8_t {
    replace,
    append,  ///< For a resumed run. A last line that a kill has cut short is ended first.
  };

  /// @throws std::system_error if `path` cannot be opened for writing.
  explicit StepLog(std::string path, Mode mode = Mode::replace) : path_(std::move(path)) {
    mid_line_ = mode == Mode::append && ends_mid_line();
    file_.reset(std::fopen(path_.c_str(), mode == Mode::append ? "ab" : "wb"));
    if (!file_) fail();
    // With no buffer, a write that fails says how far it got, and leaves nothing for the next.
    static_cast<void>(std::setvbuf(file_.get(), nullptr, _IONBF, 0));
    if (mid_line_) put("");
  }

  /// Adds the line that `to_json` gives, and flushes it.
  /// @throws std::system_error if that fails. The next line still starts on its own.
  void write(StepReport const& report, std::initializer_list<Metric> metrics = {}) {
    put(to_json(report, metrics) + '\n');
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
  };

  [[nodiscard]] bool ends_mid_line() const {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(path_, ignored)) return false;
    std::unique_ptr<std::FILE, Close> const old(std::fopen(path_.c_str(), "rb"));
    return old && std::fseek(old.get(), -1, SEEK_END) == 0 && std::fgetc(old.get()) != '\n';
  }

  void put(std::string text) {
    if (mid_line_) text.insert(0, "\n");
    std::size_t const written = std::fwrite(text.data(), 1, text.size(), file_.get());
    if (written > 0) mid_line_ = text[written - 1] != '\n';
    if (written < text.size()) fail();
  }

  [[noreturn]] void fail() const {
    int const error = errno;
    throw std::system_error(error, std::generic_category(), "keel: cannot write '" + path_ + "'");
  }

  std::string path_;
  std::unique_ptr<std::FILE, Close> file_;
  bool mid_line_ = false;
};

}  // namespace keel
