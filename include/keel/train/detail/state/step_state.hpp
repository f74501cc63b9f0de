#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include <keel/comm/detail/agreement.hpp>
#include <keel/cpu/detail/scalar_host.hpp>
#include <keel/policy/detail/saved_progress.hpp>
#include <keel/train/detail/state/run_state.hpp>
#include <keel/train/detail/step/step.hpp>

namespace keel::detail {

/// The `RunState` of a step with no other rank, whose model is on `B`.
template <Backend B>
class StepState : public RunState {
 public:
  StepState(Device<B> const& device, Step& step, ProgressCodec codec)
      : device_(device), step_(step), codec_(codec) {
    device_.synchronize();  // Host arrays may still be the source of a copy.
  }

  [[nodiscard]] TensorList const& tensors() const override { return step_.tensors(); }
  [[nodiscard]] GroupTable const& groups() const override { return step_.groups(); }
  [[nodiscard]] bool has_average() const override { return step_.format().has_average; }

  [[nodiscard]] std::vector<TensorSlice> slices() const override {
    std::vector<TensorSlice> list;
    for (Segment const& segment : step_.segments())
      if (segment.count > 0) list.push_back(step_.slice(segment));
    for (std::size_t i = 0; i < tensors().all().size(); ++i) {
      Tensor const& tensor = tensors().all()[i];
      if (!tensor.options.frozen || tensor.declared || tensor.count == 0) continue;
      device_.check(tensor.weight_region());
      list.push_back(step_.slice(segment_of(tensor, i, 0, tensor.count)));
    }
    return list;
  }

  [[nodiscard]] std::vector<std::int64_t> steps() override { return step_.steps(); }

  [[nodiscard]] Counters counters() override {
    Counters all = codec_.save(step_.policy_progress());
    all["rule.kind"] = rule_kind();
    return all;
  }

  [[nodiscard]] Counters scale_histories() override {
    return save_histories(step_.memory(), step_.layout().fp8, tensors());
  }

  [[nodiscard]] std::vector<std::string> check_scale_histories(
      Counters const& saved) const override {
    static_cast<void>(read_histories(saved, step_.layout().fp8, tensors()));
    std::int32_t fresh = 0;
    for (std::int32_t scale = tensors().weight_scales(); scale < tensors().scales(); ++scale)
      fresh += saved.contains(tensors().scaled(scale).name + "/0") ? 0 : 1;
    if (fresh == 0) return {};
    return {concat(fresh, " delayed scale(s) have no saved history, and start fresh")};
  }

  void set_scale_histories(Counters const& saved) override { step_.set_scale_histories(saved); }

  [[nodiscard]] std::string settings() const override {
    return step_.describe_policies() + groups().describe() + step_.describe_own_settings() +
           owner_settings;
  }

  [[nodiscard]] bool is_held(std::size_t tensor) const override {
    Segment const* const segment = step_.find_segment(tensor);
    return segment != nullptr && segment->grads == nullptr &&
           tensors().all()[tensor].grads != nullptr;
  }
  void hold(std::size_t tensor) override {
    step_.set_gradient(*step_.find_segment(tensor), nullptr);
  }

  [[nodiscard]] RunHistory& history() const override { return step_.history(); }
  [[nodiscard]] Outcome last_outcome() const override { return step_.progress().outcome; }

  void set_scale(Counters const& other, float expected) override {
    std::string const bytes = codec_.with_scale(step_.policy_progress(), other);
    Progress changed{};
    bytes.copy(reinterpret_cast<char*>(&changed), sizeof changed);
    if (changed.outcome.next_loss_scale != expected) {
      refuse("a shared loss scale needs policies with the same settings, but one gives ", expected,
             " where the other gives ", changed.outcome.next_loss_scale);
    }
    step_.set_policy_progress(bytes);
  }

  [[nodiscard]] bool is_on_host(TensorSlice const& slice) const override {
    return slice.on_host || std::derived_from<Device<B>, HostDevice>;
  }

  void download(TensorSlice const& slice, void* to, void const* from, std::size_t bytes) override {
    slice.on_host ? static_cast<void>(std::memcpy(to, from, bytes))
                  : device_.download(to, from, bytes);
  }

  [[nodiscard]] std::vector<std::string> check(Counters const& saved) const override {
    std::vector<std::string> notes;
    codec_.load(saved, notes);
    return notes;
  }

  void set_counters(Counters const& saved) override {
    std::vector<std::string> notes;
    step_.set_policy_progress(codec_.load(saved, notes));
  }

  void set_steps(std::span<std::int64_t const> steps) override { step_.set_steps(steps); }

  void upload(TensorSlice const& slice, void* to, void const* from, std::size_t bytes) override {
    slice.on_host ? static_cast<void>(std::memcpy(to, from, bytes))
                  : device_.upload(to, from, bytes);
  }

 protected:
  void distribute_weights(bool /*complete*/) override {
    step_.note_load();
    step_.refresh_copies([] {});
  }

 private:
  Device<B> device_;
  Step& step_;
  ProgressCodec codec_;
};

/// The same for one of several ranks.
template <Backend B>
class RankState : public StepState<B> {
 public:
  RankState(ProcessGroup<B>& comm, Step& step, ProgressCodec codec)
      : StepState<B>(comm.main(), step, codec), comm_(comm) {}

  [[nodiscard]] int rank() const override { return comm_.rank(); }
  [[nodiscard]] int world() const override { return comm_.world(); }

  [[nodiscard]] std::vector<std::string> all_gather(std::string const& mine) override {
    return all_texts(comm_, mine);
  }

  void broadcast(std::span<std::byte> bytes, int root) override {
    comm_.host_broadcast(bytes, root);
  }

  void replicate(TensorSlice const& slice, std::span<std::byte> array, int root) override {
    if (slice.on_host) return broadcast(array, root);
    if (world() == 1) return;
    comm_.follow();
    comm_.broadcast(array.data(), std::ssize(array), root);
    comm_.join();
  }

 private:
  ProcessGroup<B>& comm_;
};

}  // namespace keel::detail
