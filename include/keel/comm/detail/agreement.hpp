#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <keel/comm/detail/process_group.hpp>
#include <keel/core/detail/random.hpp>

namespace keel::detail {

template <Backend B>
std::string text_of_rank(ProcessGroup<B>& comm, std::string text, int rank) {
  std::size_t size = text.size();
  comm.host_broadcast(std::span<std::size_t>(&size, 1), rank);
  text.resize(size);
  comm.host_broadcast(std::span<char>(text), rank);
  return text;
}

/// Every rank's text, in a number of collectives that does not grow with the world.
template <Backend B>
std::vector<std::string> all_texts(ProcessGroup<B>& comm, std::string const& mine) {
  using Block = std::array<char, 256>;
  std::vector<std::size_t> const sizes = comm.host_all_gather(mine.size());
  std::vector<std::string> texts(sizes.size());
  for (std::size_t at = 0, longest = (std::ranges::max)(sizes); at < longest; at += sizeof(Block)) {
    Block block{};
    if (at < mine.size()) mine.copy(block.data(), block.size(), at);
    std::vector<Block> const blocks = comm.host_all_gather(block);
    for (std::size_t rank = 0; rank < sizes.size(); ++rank)
      if (at < sizes[rank])
        texts[rank].append(blocks[rank].data(), least(sizeof(Block), sizes[rank] - at));
  }
  return texts;
}

/// Refuses, on every rank and with the same words, lines that are not the same on all.
template <Backend B>
void require_agreement(ProcessGroup<B>& comm, std::string const& lines) {
  std::uint64_t digest = 0;
  for (char const c : lines) digest = mix(digest + static_cast<unsigned char>(c) + 1);
  std::vector<std::uint64_t> const digests = comm.host_all_gather(digest);
  auto const odd = std::ranges::find_if(digests, [&](std::uint64_t d) { return d != digests[0]; });
  if (odd == digests.end()) return;

  auto const rank = static_cast<int>(odd - digests.begin());
  std::string const first = text_of_rank(comm, lines, 0);
  std::string const other = text_of_rank(comm, lines, rank);
  auto const same =
      static_cast<std::size_t>(std::ranges::mismatch(first, other).in1 - first.begin());
  std::size_t const start = std::string_view(first).substr(0, same).rfind('\n') + 1;
  auto const line = [&](std::string const& text) {
    return start < text.size() ? text.substr(start, text.find('\n', start) - start)
                               : "nothing more";
  };
  refuse("the ranks differ: rank 0 has \"", line(first), "\" where rank ", rank, " has \"",
         line(other), "\"");
}

/// Runs `action`, and throws on every rank if it threw on any, so that none is left waiting.
template <Backend B, std::invocable Action>
void succeed_together(ProcessGroup<B>& comm, Action action) {
  std::exception_ptr error;
  std::string message;
  try {
    action();
  } catch (std::exception const& thrown) {
    error = std::current_exception();
    message = thrown.what();
  } catch (...) {
    error = std::current_exception();
    message = "an exception of an unknown type";
  }
  std::vector<char> const failed = comm.host_all_gather(error ? '1' : '0');
  auto const first = std::ranges::find(failed, '1');
  if (first == failed.end()) return;
  auto const rank = static_cast<int>(first - failed.begin());
  message = text_of_rank(comm, message, rank);
  if (error) std::rethrow_exception(error);
  refuse("rank ", rank, " failed: ", message);
}

}  // namespace keel::detail
