#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <keel/comm/agreement.hpp>
#include <keel/train/run_state.hpp>
#include <keel/train/step.hpp>

namespace keel::detail {

/// The `RunState` of a `Step` on `Holder`, whose model and ranks are on `B`: all of an optimizer's,
/// and most of an engine's.
template <Backend B, Backend Holder, Element T, PolicySet P>
class StepState : public RunState {
 public:
  /// `link` is null for a run with no communicator.
  StepState(Device<B> const& device, Link<B>* link, Step<Holder, T, P>& step)
      : device_(device), link_(link), step_(step) {
    device_.synchronize();  // Host arrays may still be the source of a copy.
  }

  [[nodiscard]] int rank() const override { return link_ != nullptr ? link_->rank() : 0; }
  [[nodiscard]] int world() const override { return link_ != nullptr ? link_->world() : 1; }
  [[nodiscard]] bool ranks_differ() const override { return world() > 1; }

  [[nodiscard]] std::vector<std::string> all_gather(std::string const& mine) override {
    return world() > 1 ? all_texts(*link_, mine) : std::vector{mine};
  }

  void broadcast(std::span<std::byte> bytes, int root) override {
    if (world() > 1) link_->host_broadcast(bytes, root);
  }

  void replicate(Share const& share, ShareArray array, int root) override {
    std::int64_t const bytes = share.count * size_of(array.type);
    if (share.on_host)
      return broadcast({static_cast<std::byte*>(array.data), static_cast<std::size_t>(bytes)},
                       root);
    if (world() == 1) return;
    link_->follow();
    link_->broadcast(array.data, bytes, root);
    link_->join();
  }

  [[nodiscard]] TensorList const& tensors() const override { return step_.tensors(); }

  [[nodiscard]] int slots_of(std::size_t tensor) const override {
    return tensors().all()[tensor].options.frozen ? 0 : step_.groups().slots_of(tensor);
  }

  [[nodiscard]] std::vector<Share> shares() const override {
    std::vector<Share> list;
    for (Segment const& segment : step_.segments())
      if (segment.count > 0) list.push_back(share_of<P>(segment, tensors()));
    for (std::size_t i = 0; i < tensors().all().size(); ++i) {
      Tensor const& tensor = tensors().all()[i];
      if (!tensor.options.frozen || tensor.declared || tensor.count == 0) continue;
      device_.check(tensor.weight_region());
      list.push_back(share_of<P>(segment_of(tensor, i, 0, tensor.count), tensors()));
    }
    return list;
  }

  [[nodiscard]] std::vector<std::int64_t> steps() override { return step_.steps(); }

  [[nodiscard]] Counters counters() override {
    Counters all = step_.progress().save(step_.judges());
    all["rule.kind"] = rule_kind();
    return all;
  }

  [[nodiscard]] std::string rule_kind() const override {
    return kind_name(step_.groups().rules()[0]);
  }

  [[nodiscard]] std::string settings() const override { return step_.settings(); }

  void download(Share const& share, void* to, void const* from, std::size_t bytes) override {
    share.on_host ? static_cast<void>(std::memcpy(to, from, bytes))
                  : device_.download(to, from, bytes);
  }

  [[nodiscard]] std::vector<std::string> check(Counters const& saved) const override {
    std::vector<std::string> notes;
    static_cast<void>(Progress<P>::load(step_.judges(), saved, notes));
    return notes;
  }

  void set_counters(Counters const& saved) override {
    std::vector<std::string> notes;
    step_.set_progress(Progress<P>::load(step_.judges(), saved, notes));
  }

  void set_steps(std::span<std::int64_t const> steps) override { step_.set_steps(steps); }

  void upload(Share const& share, void* to, void const* from, std::size_t bytes) override {
    share.on_host ? static_cast<void>(std::memcpy(to, from, bytes))
                  : device_.upload(to, from, bytes);
  }

 protected:
  void publish_weights(bool /*complete*/) override { step_.note_load(); }

 private:
  Device<B> device_;
  Link<B>* link_;
  Step<Holder, T, P>& step_;
};

}  // namespace keel::detail
