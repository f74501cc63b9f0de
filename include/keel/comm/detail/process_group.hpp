#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <keel/comm/single_rank.hpp>
#include <keel/core/communicator.hpp>
#include <keel/core/detail/memory.hpp>

namespace keel::detail {

/// The points in the two queues that the library waits for.
enum class Mark : std::uint8_t {
  joined,
  root_grads,
  even_grads,
  odd_grads,
  root_weights,
  even_weights,
  odd_weights,
  even_verdict,
  odd_verdict,
  count
};

/// A communicator and the side queue that all its collectives run on, in one order.
///
/// The communicator's type is erased here, so that it multiplies no kernel and no engine.
template <Backend B>
class ProcessGroup {
 public:
  /// The size of the buffer through which host data travels.
  static std::size_t relay_bytes(int world) {
    return (1U << 16) + 512 * static_cast<std::size_t>(world);
  }

  template <Communicator<B> C>
  ProcessGroup(B backend, C const& comm)
      : rank_(comm.rank()),
        world_(comm.size()),
        channel_(channel_to(comm)),
        main_(backend),
        streams_(backend, static_cast<int>(Mark::count), [this] { return channel_->ready(); }),
        side_(streams_.side()),
        relay_(main_, relay_bytes(world_), Lifetime::state) {}
  ProcessGroup(ProcessGroup const&) = delete;
  ProcessGroup& operator=(ProcessGroup const&) = delete;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int world() const { return world_; }
  [[nodiscard]] Device<B> const& main() const { return main_; }

  /// Throws if the communicator has failed: a result read since then means nothing.
  void check() { static_cast<void>(channel_->ready()); }

  // Ordering. `follow` puts later side work after the main queue's work so far, and `await` puts
  // later main work after a side mark. `stamp` marks the main queue, for the host to `wait` on.

  void follow() { streams_.follow(); }
  void mark(Mark point) { streams_.mark(static_cast<int>(point)); }
  void await(Mark point) { streams_.await(static_cast<int>(point)); }
  void stamp(Mark point) { streams_.stamp(static_cast<int>(point)); }
  void wait(Mark point) { streams_.wait(static_cast<int>(point)); }
  void join() {
    mark(Mark::joined);
    await(Mark::joined);
  }

  /// Must precede the release of any buffer that side work may still use.
  void abandon() noexcept { streams_.abandon(); }

  /// Whether the main queue's work now goes into a graph.
  [[nodiscard]] bool capturing() const {
    if constexpr (Streams<B>::asynchronous) return streams_.capturing();
    return false;
  }

  class OneQueue;

  // Side work. It may run after the call returns, so it captures by value.

  template <std::invocable<Device<B> const&> Work>
  void run(Work work) {
    streams_.enqueue([this, work] { work(side_); });
  }
  void copy(void* to, void const* from, std::int64_t bytes) {
    run([=](Device<B> const& device) { device.copy(to, from, size(bytes)); });
  }
  void broadcast(void* data, std::int64_t bytes, int root) {
    streams_.enqueue([=, this] { channel_->broadcast(streams_.side(), data, size(bytes), root); });
  }
  void all_gather(void const* mine, void* all, std::int64_t bytes) {
    streams_.enqueue([=, this] { channel_->all_gather(streams_.side(), mine, all, size(bytes)); });
  }
  void all_gather(void* all, std::int64_t bytes) {
    if (world_ > 1) all_gather(static_cast<std::byte*>(all) + rank_ * bytes, all, bytes);
  }
  void all_to_all(void const* from, void* to, std::int64_t bytes) {
    streams_.enqueue([=, this] { channel_->all_to_all(streams_.side(), from, to, size(bytes)); });
  }
  void reduce_scatter(float* values, std::int64_t count) {
    streams_.enqueue([=, this] { channel_->reduce_scatter(streams_.side(), values, size(count)); });
  }
  void all_reduce(float* values, std::int64_t count) {
    streams_.enqueue([=, this] { channel_->all_reduce(streams_.side(), values, size(count)); });
  }

  // Collectives on host data, for start-up and queries. Each waits.

  template <class T>
    requires(std::is_trivially_copyable_v<T> && sizeof(T) <= 512)
  std::vector<T> host_all_gather(T const& mine) {
    std::vector<T> all(static_cast<std::size_t>(world_), mine);
    relay(std::span(all), [this](T* data, std::int64_t /*count*/) { all_gather(data, sizeof(T)); });
    return all;
  }

  template <class T>
    requires std::is_trivially_copyable_v<T>
  void host_broadcast(std::span<T> values, int root) {
    relay(values, [&](T* data, std::int64_t count) {
      broadcast(data, count * std::int64_t{sizeof(T)}, root);
    });
  }

  void host_all_reduce(std::span<float> values) {
    relay(values, [this](float* data, std::int64_t count) { all_reduce(data, count); });
  }

 private:
  struct Channel {
    virtual ~Channel() = default;
    virtual bool ready() = 0;
    virtual void broadcast(B, void*, std::size_t, int) = 0;
    virtual void all_gather(B, void const*, void*, std::size_t) = 0;
    virtual void all_to_all(B, void const*, void*, std::size_t) = 0;
    virtual void reduce_scatter(B, float*, std::size_t) = 0;
    virtual void all_reduce(B, float*, std::size_t) = 0;
  };

  template <Communicator<B> C>
  struct Held final : Channel {
    C comm;

    explicit Held(C given) : comm(std::move(given)) {}
    bool ready() override { return comm.ready(); }
    void broadcast(B on, void* data, std::size_t bytes, int root) override {
      comm.broadcast(on, data, bytes, root);
    }
    void all_gather(B on, void const* mine, void* all, std::size_t bytes) override {
      comm.all_gather(on, mine, all, bytes);
    }
    void all_to_all(B on, void const* from, void* to, std::size_t bytes) override {
      comm.all_to_all(on, from, to, bytes);
    }
    void reduce_scatter(B on, float* values, std::size_t count) override {
      comm.reduce_scatter(on, values, count);
    }
    void all_reduce(B on, float* values, std::size_t count) override {
      comm.all_reduce(on, values, count);
    }
  };

  template <Communicator<B> C>
  static std::unique_ptr<Channel> channel_to(C const& comm) {
    return std::make_unique<Held<C>>(comm);
  }

  static std::size_t size(std::int64_t count) { return static_cast<std::size_t>(count); }

  template <class T, std::invocable<T*, std::int64_t> Collective>
  void relay(std::span<T> values, Collective collective) {
    if (world_ == 1) return;
    while (!values.empty()) {
      std::span<T> const part = values.first(least(values.size(), relay_.bytes() / sizeof(T)));
      main_.upload(relay_.data(), part.data(), part.size_bytes());
      follow();
      collective(static_cast<T*>(relay_.data()), std::ssize(part));
      join();
      main_.download(part.data(), relay_.data(), part.size_bytes());
      check();
      values = values.subspan(part.size());
    }
  }

  int rank_;
  int world_;
  std::unique_ptr<Channel> channel_;
  Device<B> main_;
  Streams<B> streams_;
  Device<B> side_;
  Buffer<B> relay_;
};

/// While it lives, a world of one does all its work on the main queue, without its communicator.
template <Backend B>
class ProcessGroup<B>::OneQueue {
 public:
  explicit OneQueue(ProcessGroup& group) : group_(group) { turn(true); }
  OneQueue(OneQueue const&) = delete;
  OneQueue& operator=(OneQueue const&) = delete;
  ~OneQueue() { turn(false); }

 private:
  void turn(bool merged) noexcept {
    group_.streams_.merge(merged);
    std::swap(group_.side_, device_);
    std::swap(group_.channel_, channel_);
  }

  ProcessGroup& group_;
  Device<B> device_ = group_.main_;
  std::unique_ptr<Channel> channel_ = channel_to(SingleRank{});
};

}  // namespace keel::detail
