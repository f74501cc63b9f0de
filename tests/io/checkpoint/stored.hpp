#pragma once

#include <concepts>
#include <string>
#include <vector>

#include <keel/io/detail/safetensors/layout.hpp>

#include "io/checkpoint/support.hpp"

// Safetensors files with any content.
namespace test {

struct Stored {
  std::string name;
  std::string dtype;
  keel::Shape shape;
  std::string bytes;
};

template <std::convertible_to<double> T>
std::string repeated(T value, std::size_t count) {
  std::vector<T> const values(count, value);
  return {reinterpret_cast<char const*>(values.data()), count * sizeof(T)};
}

inline void write_tensors(Path const& path, std::vector<Stored> const& tensors) {
  std::vector<keel::detail::disk::Entry> entries;
  std::string data;
  for (Stored const& tensor : tensors) {
    entries.push_back({tensor.name, tensor.dtype, tensor.shape});
    data += tensor.bytes;
  }
  write_file(path, keel::detail::disk::lay_out(entries) + data);
}

}  // namespace test
