#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <keel/comm/detail/agreement.hpp>
#include <keel/train/detail/state/run_state.hpp>
#include <keel/train/step.hpp>

namespace keel::detail {

/// The `RunState` of a `Step` on `Holder`, whose model and ranks are on `B`: all of an optimizer's,
/// and most of an engine's.
template <Backend B, Backend Holder, Element T, PolicySet P>
class StepState : public RunState {
 public:
  /// `comm` is null for a run with no communicator.
  StepState(Device<B> const& device, ProcessGroup<B>* comm, Step<Holder, T, P>& step)
      : device_(device), comm_(comm), step_(step) {
    device_.synchronize();  // Host arrays may still be the source of a copy.
  }

  [[nodiscard]] int rank() const override { return comm_ != nullptr ? comm_->rank() : 0; }
  [[nodiscard]] int world() const override { return comm_ != nullptr ? comm_->world() : 1; }
  [[nodiscard]] bool ranks_differ() const override { return world() > 1; }

  [[nodiscard]] std::vector<std::string> all_gather(std::string const& mine) override {
    return world() > 1 ? all_texts(*comm_, mine) : std::vector{mine};
  }

  void broadcast(std::span<std::byte> bytes, int root) override {
    if (world() > 1) comm_->host_broadcast(bytes, root);
  }

  void replicate(TensorSlice const& slice, TypedArray array, int root) override {
    std::int64_t const bytes = slice.count * size_of(array.type);
    if (slice.on_host)
      return broadcast({static_cast<std::byte*>(array.data), static_cast<std::size_t>(bytes)},
                       root);
    if (world() == 1) return;
    comm_->follow();
    comm_->broadcast(array.data, bytes, root);
    comm_->join();
  }

  [[nodiscard]] TensorList const& tensors() const override { return step_.tensors(); }

  [[nodiscard]] int slots_of(std::size_t tensor) const override {
    return tensors().all()[tensor].options.frozen ? 0 : step_.groups().slots_of(tensor);
  }

  [[nodiscard]] std::vector<TensorSlice> slices() const override {
    std::vector<TensorSlice> list;
    for (Segment const& segment : step_.segments())
      if (segment.count > 0) list.push_back(slice_of<P>(segment, tensors()));
    for (std::size_t i = 0; i < tensors().all().size(); ++i) {
      Tensor const& tensor = tensors().all()[i];
      if (!tensor.options.frozen || tensor.declared || tensor.count == 0) continue;
      device_.check(tensor.weight_region());
      list.push_back(slice_of<P>(segment_of(tensor, i, 0, tensor.count), tensors()));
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

  void download(TensorSlice const& slice, void* to, void const* from, std::size_t bytes) override {
    slice.on_host ? static_cast<void>(std::memcpy(to, from, bytes))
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

  void upload(TensorSlice const& slice, void* to, void const* from, std::size_t bytes) override {
    slice.on_host ? static_cast<void>(std::memcpy(to, from, bytes))
                  : device_.upload(to, from, bytes);
  }

 protected:
  void distribute_weights(bool /*complete*/) override { step_.note_load(); }

 private:
  Device<B> device_;
  ProcessGroup<B>* comm_;
  Step<Holder, T, P>& step_;
};

}  // namespace keel::detail
