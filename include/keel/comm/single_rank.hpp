#pragma once

#include <cstddef>

#include <keel/core/communicator.hpp>

namespace keel {

/// A world of one, on any back end.
struct SingleRank {
  static int rank() { return 0; }
  static int size() { return 1; }
  static bool ready() { return true; }

  template <Backend B>
  static void broadcast(B /*backend*/, void* /*data*/, std::size_t /*bytes*/, int /*root*/) {}

  template <Backend B>
  static void all_gather(B backend, void const* mine, void* all, std::size_t bytes) {
    if (mine != all) detail::Device<B>(backend).copy(all, mine, bytes);
  }

  template <Backend B>
  static void all_to_all(B backend, void const* from, void* to, std::size_t bytes) {
    all_gather(backend, from, to, bytes);
  }

  template <Backend B>
  static void reduce_scatter(B /*backend*/, float* /*values*/, std::size_t /*count*/) {}

  template <Backend B>
  static void all_reduce(B /*backend*/, float* /*values*/, std::size_t /*count*/) {}
};

}  // namespace keel
