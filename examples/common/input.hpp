#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace examples {

/// A file's bytes, whatever their encoding. It must hold between `minimum` bytes and 1 GiB.
inline std::vector<std::uint8_t> read_text(std::string const& path, std::size_t minimum) {
  std::ifstream file(path, std::ios::binary);
  std::vector<std::uint8_t> bytes;
  std::array<char, 1 << 16> block{};
  while (file.read(block.data(), block.size()).gcount() > 0) {
    bytes.insert(bytes.end(), block.begin(), block.begin() + file.gcount());
    if (bytes.size() > std::size_t{1} << 30)
      throw std::runtime_error("'" + path + "' is over 1 GiB");
  }
  if (!file.eof()) throw std::runtime_error("cannot read '" + path + "'");
  if (bytes.size() < minimum) {
    throw std::runtime_error("'" + path + "' has " + std::to_string(bytes.size()) +
                             " bytes, but the program needs at least " + std::to_string(minimum));
  }
  return bytes;
}

inline int parse_int(std::string const& name, std::string_view text, int lowest, int highest) {
  int value = 0;
  auto const [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size() || value < lowest ||
      value > highest) {
    throw std::runtime_error(name + " must be a whole number from " + std::to_string(lowest) +
                             " to " + std::to_string(highest) + ", but is '" + std::string(text) +
                             "'");
  }
  return value;
}

}  // namespace examples
