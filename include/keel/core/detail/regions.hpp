#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include <keel/core/detail/error.hpp>
#include <keel/core/element.hpp>
#include <keel/core/table.hpp>

namespace keel::detail {

/// An array of the user's, and what messages call it: "the gradient of 'proj.bias'".
struct Region {
  std::string name;
  void const* data = nullptr;
  std::int64_t count = 0;
  DType dtype = DType::f32;
  std::int64_t word_bytes = 0;  ///< For an array of integers, which has no `dtype`.

  [[nodiscard]] std::int64_t each() const { return word_bytes > 0 ? word_bytes : size_of(dtype); }
  [[nodiscard]] std::int64_t bytes() const { return count * each(); }
  [[nodiscard]] std::uintptr_t begin() const { return reinterpret_cast<std::uintptr_t>(data); }
  [[nodiscard]] std::uintptr_t end() const {
    return begin() + static_cast<std::uintptr_t>(bytes());
  }

  /// Refuses what can be seen to be wrong on any back end.
  void check() const {
    if (count < 0 || count > max_elements) {
      refuse(name, ": the count must be between 0 and 2^43, but is ", count);
    }
    if (count > 0 && data == nullptr) refuse(name, ": null pointer for ", count, " elements");
    if (count > 0 && begin() % static_cast<std::uintptr_t>(each()) != 0) {
      refuse(name, ": address ", data, " is not aligned for ",
             word_bytes > 0 ? "its integers" : name_of(dtype));
    }
  }
};

/// Regions that may not overlap.
class RegionSet {
 public:
  static void check_apart(Region const& a, Region const& b) {
    if (a.count == 0 || b.count == 0 || a.end() <= b.begin() || b.end() <= a.begin()) return;
    refuse(a.name, " (", a.bytes(), " bytes at ", a.data, ") overlaps ", b.name, " (", b.bytes(),
           " bytes at ", b.data, ")");
  }

  void check_clear(Region const& region) const {
    auto const after = regions_.lower_bound(region.end());
    if (after != regions_.begin()) check_apart(region, std::prev(after)->second);
  }

  void insert(Region region) {
    check_clear(region);
    if (region.count > 0) regions_.emplace(region.begin(), std::move(region));
  }

 private:
  std::map<std::uintptr_t, Region> regions_;
};

}  // namespace keel::detail
