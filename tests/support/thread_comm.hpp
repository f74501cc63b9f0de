#pragma once

#include <chrono>
#include <cstddef>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include <keel/keel.hpp>

namespace test {

/// A communicator among threads. It touches no buffer until every rank has posted the same
/// operation and one of them polls, so a buffer that is reused too early gives a wrong answer.
class ThreadComm {
 public:
  static std::vector<ThreadComm> group(int world) {
    auto const hub = std::make_shared<Hub>();
    hub->posts.resize(static_cast<std::size_t>(world));
    std::vector<ThreadComm> ranks;
    ranks.reserve(hub->posts.size());
    for (std::size_t rank = 0; rank < hub->posts.size(); ++rank) ranks.push_back({hub, rank});
    return ranks;
  }

  [[nodiscard]] int rank() const { return static_cast<int>(rank_); }
  [[nodiscard]] int size() const { return static_cast<int>(hub_->posts.size()); }

  [[nodiscard]] bool ready() const {
    std::lock_guard const lock(hub_->mutex);
    Post const& own = hub_->posts[rank_];
    if (own.kind == Kind::none) return true;
    if (hub_->posted == hub_->posts.size()) {
      complete();
    } else if (Clock::now() - own.time > std::chrono::seconds(60)) {
      throw keel::CommError("a rank is missing from a collective");
    }
    return own.kind == Kind::none;
  }

  void broadcast(keel::Cpu /*on*/, void* data, std::size_t bytes, int root) const {
    post({Kind::broadcast, data, data, bytes, static_cast<std::size_t>(root)});
  }
  void all_gather(keel::Cpu /*on*/, void const* mine, void* all, std::size_t bytes) const {
    post({Kind::all_gather, mine, all, bytes});
  }
  void all_to_all(keel::Cpu /*on*/, void const* from, void* to, std::size_t bytes) const {
    post({Kind::all_to_all, from, to, bytes});
  }
  void reduce_scatter(keel::Cpu /*on*/, float* values, std::size_t count) const {
    post({Kind::reduce_scatter, values, values, count});
  }
  void all_reduce(keel::Cpu /*on*/, float* values, std::size_t count) const {
    post({Kind::all_reduce, values, values, count});
  }

 private:
  using Clock = std::chrono::steady_clock;
  enum class Kind : std::uint8_t {
    none,
    broadcast,
    all_gather,
    all_to_all,
    reduce_scatter,
    all_reduce
  };

  struct Post {
    Kind kind = Kind::none;
    void const* from = nullptr;
    void* to = nullptr;
    std::size_t size = 0;
    std::size_t root = 0;
    Clock::time_point time = Clock::now();
  };

  struct Hub {
    std::mutex mutex;
    std::vector<Post> posts;
    std::size_t posted = 0;
  };

  ThreadComm(std::shared_ptr<Hub> hub, std::size_t rank) : hub_(std::move(hub)), rank_(rank) {}

  void post(Post post) const {
    std::lock_guard const lock(hub_->mutex);
    if (hub_->posts[rank_].kind != Kind::none) throw keel::CommError("two collectives at once");
    hub_->posts[rank_] = post;
    ++hub_->posted;
  }

  void complete() const {
    std::vector<Post>& posts = hub_->posts;
    Post const first = posts[0];
    for (Post const& post : posts) {
      if (post.kind != first.kind || post.size != first.size)
        throw keel::CommError("collectives differ");
    }
    first.kind >= Kind::reduce_scatter ? add(posts) : move(posts);
    for (Post& post : posts) post.kind = Kind::none;
    hub_->posted = 0;
  }

  static void move(std::vector<Post> const& posts) {
    for (std::size_t to = 0; to < posts.size(); ++to) {
      for (std::size_t from = 0; from < posts.size(); ++from) {
        Post const& post = posts[to];
        if (post.size == 0 || (post.kind == Kind::broadcast && from != post.root)) continue;
        std::memmove(
            static_cast<char*>(post.to) + (post.kind == Kind::broadcast ? 0 : from * post.size),
            static_cast<char const*>(posts[from].from) +
                (post.kind == Kind::all_to_all ? to * post.size : 0),
            post.size);
      }
    }
  }

  /// The parts that a reduce-scatter leaves undefined become NaN.
  static void add(std::vector<Post> const& posts) {
    bool const scatter = posts[0].kind == Kind::reduce_scatter;
    std::size_t const size = posts[0].size;
    for (std::size_t i = 0; i < size * (scatter ? posts.size() : 1); ++i) {
      float sum = -0.0F;
      for (Post const& post : posts) sum += static_cast<float const*>(post.from)[i];
      for (std::size_t rank = 0; rank < posts.size(); ++rank) {
        static_cast<float*>(posts[rank].to)[i] =
            scatter && i / size != rank ? __builtin_nanf("") : sum;
      }
    }
  }

  std::shared_ptr<Hub> hub_;
  std::size_t rank_;
};

}  // namespace test
