#include "files.hpp"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <stdexcept>
#include <string>

#include <keel/io/safetensors.hpp>

#include "../common/input.hpp"

namespace gpt {
namespace {

constexpr int largest_size = 1 << 20;

/// Files saved from a whole language model have a prefix that those of a bare transformer lack.
std::string stored_name(keel::SafetensorsFile const& file, std::string_view name) {
  return (file.find("transformer.wte.weight") != nullptr ? "transformer." : "") + std::string(name);
}

Config config_of(std::string const& path) {
  keel::SafetensorsFile const file(path);
  auto const matrix = [&](std::string_view name) {
    keel::Shape const& shape = file.at(stored_name(file, name)).shape;
    auto const fits = [](std::int64_t size) { return size > 0 && size <= largest_size; };
    if (shape.dims.size() != 2 || !std::ranges::all_of(shape.dims, fits)) {
      throw std::runtime_error("'" + path + "' is no GPT-2: " + std::string(name) + " is " +
                               to_string(shape));
    }
    return std::pair(static_cast<int>(shape.dims[0]), static_cast<int>(shape.dims[1]));
  };
  auto const [vocabulary, width] = matrix("wte.weight");
  Config config{vocabulary, matrix("wpe.weight").first, width, 0, std::max(width / 64, 1)};
  while (file.find(stored_name(file, "h." + std::to_string(config.layers) + ".ln_1.weight")) !=
         nullptr) {
    ++config.layers;
  }
  for (keel::StoredTensor const& tensor : file.tensors()) {
    std::string const blocks = stored_name(file, "h.");
    int number = 0;
    if (!tensor.name.starts_with(blocks)) continue;
    std::from_chars(tensor.name.data() + blocks.size(), tensor.name.data() + tensor.name.size(),
                    number);
    if (number < config.layers) continue;
    throw std::runtime_error("'" + path + "' has " + tensor.name + " but no block " +
                             std::to_string(config.layers));
  }
  if (config.layers == 0) throw std::runtime_error("'" + path + "' is no GPT-2: it has no block");
  // Files that store a tied table twice are common, so only a different one is refused.
  if (auto const* head = file.find("lm_head.weight");
      head != nullptr &&
      !std::ranges::equal(head->bytes, file.at(stored_name(file, "wte.weight")).bytes)) {
    throw std::runtime_error("'" + path + "' has an lm_head.weight that differs from wte.weight, " +
                             "but this model ties them");
  }
  return config;
}

/// Digits are the same in UTF-8 and UTF-16 once the byte-order mark and the zero bytes are gone.
std::string plain_text(std::vector<std::uint8_t> const& bytes) {
  std::string text(bytes.begin(), bytes.end());
  if (text.starts_with("\xef\xbb\xbf")) return text.substr(3);
  if (!text.starts_with("\xff\xfe") && !text.starts_with("\xfe\xff")) return text;
  std::erase(text, '\0');
  return text.substr(2);
}

}  // namespace

ModelOptions model_options(examples::Flags const& flags) {
  ModelOptions options;
  options.weights = flags.text("--weights");
  Config& config = options.config;
  if (options.weights) config = config_of(*options.weights);
  for (auto [name, size] :
       {std::pair("--layers", &config.layers), std::pair("--width", &config.width),
        std::pair("--vocabulary", &config.vocabulary),
        std::pair("--positions", &config.positions)}) {
    int const given = flags.integer(name, *size, 1, largest_size);
    if (options.weights && given != *size) {
      throw std::runtime_error(std::string(name) + " is " + std::to_string(given) + ", but '" +
                               *options.weights + "' has " + std::to_string(*size));
    }
    *size = given;
  }
  config.heads = flags.integer("--heads", config.heads, 1);
  if (config.width % config.heads != 0) {
    throw std::runtime_error("--heads is " + std::to_string(config.heads) +
                             ", which does not divide the width, " + std::to_string(config.width));
  }
  options.precision = flags.choice("--precision");
  options.cuda = flags.choice("--device") == "cuda";
  options.seed = flags.integer("--seed", 1, 0, INT32_MAX);
  return options;
}

void check_output(std::string const& flag, std::optional<std::string> const& output,
                  std::initializer_list<std::optional<std::string>> inputs) {
  for (auto const& input : inputs) {
    std::error_code absent;
    if (input && output && std::filesystem::equivalent(*input, *output, absent)) {
      throw std::runtime_error(flag + " would overwrite the input '" + *input + "'");
    }
  }
}

void check_token(std::string const& place, std::int64_t id, int vocabulary) {
  if (id < vocabulary) return;
  throw std::runtime_error(place + " has the token " + std::to_string(id) +
                           ", but the vocabulary has " + std::to_string(vocabulary) +
                           "; see --vocabulary");
}

std::vector<Tokens> read_token_lines(std::string const& path, int vocabulary) {
  std::string const text = plain_text(examples::read_text(path, 1));
  std::vector<Tokens> lines(1);
  int line = 1;
  bool bracketed = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    std::size_t const end = std::min(text.find_first_of(" \t\r\n,;[]", at), text.size());
    if (end > at) {
      auto const place = [&] { return "line " + std::to_string(line) + " of '" + path + "'"; };
      int const id =
          examples::parse_int("a token on " + place(),
                              text.substr(at, std::min<std::size_t>(end - at, 40)), 0, INT32_MAX);
      check_token(place(), id, vocabulary);
      lines.back().push_back(id);
    }
    at = end;
    bool const line_ends = text[at] == '\n' || (text[at] == '\r' && text[at + 1] != '\n');
    if (line_ends) ++line;
    if (text[at] == '[') bracketed = true;
    if (text[at] == ']') bracketed = false;
    // A list is one sequence, however it is laid out.
    if ((text[at] == ']' || (line_ends && !bracketed)) && !lines.back().empty())
      lines.emplace_back();
  }
  if (lines.back().empty()) lines.pop_back();
  if (lines.empty()) throw std::runtime_error("'" + path + "' has no token ids");
  return lines;
}

void read_weights(std::string const& path, std::string_view name,
                  std::vector<std::int64_t> const& shape, std::span<float> values) {
  keel::SafetensorsFile const file(path);
  std::string const stored = stored_name(file, name);
  for (char const* const suffix : {"_scale", "_scale_inv"}) {
    if (file.find(stored + suffix) == nullptr) continue;
    throw std::runtime_error("'" + path + "' has " + stored + suffix +
                             ", but --weights takes no quantized model");
  }
  file.read(stored, values.data(), shape);
}

}  // namespace gpt
