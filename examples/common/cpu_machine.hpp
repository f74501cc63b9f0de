#pragma once

#include <algorithm>
#include <concepts>
#include <memory>
#include <vector>

#include <keel/keel.hpp>

namespace examples {

/// Memory and loops for a model on the CPU.
class CpuMachine {
 public:
  static keel::Cpu backend() { return {}; }

  /// A copy of `values` that lasts as long as the machine.
  template <std::copyable T>
  T* hold(std::vector<T> const& values) {
    auto const copy = std::make_shared<std::vector<T>>(values);
    held_.push_back(copy);
    return copy->data();
  }

  template <std::copyable T>
  static void write(T* to, std::vector<T> const& values) {
    std::ranges::copy(values, to);
  }

  template <std::copyable T>
  static std::vector<T> read(T const* from, int count) {
    return {from, from + count};
  }

  /// `cost` is an index's work in multiply-adds, roughly. Little work is not worth waking a thread
  /// for.
  template <std::invocable<int> Pass>
  static void for_each(int count, Pass pass, [[maybe_unused]] double cost = 1) {
#if defined(_OPENMP)
#pragma omp parallel for if (count > 1 && count * cost > 1e5)
#endif
    for (int i = 0; i < count; ++i) pass(i);
  }

 private:
  std::vector<std::shared_ptr<void>> held_;
};

}  // namespace examples
