#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>

#include <keel/ops/probes.hpp>
#include <keel/train/detail/recovery/recovery_runner.hpp>

namespace keel::detail {

/// The parts of an optimizer or engine that exist only if its policies ask: probes and a rescuer.
template <Backend B, class... Policies>
class Extras {
  using Resolution = Resolve<Policies...>;
  using Recovery = typename Resolution::Recovery;
  using Rescue = RecoveryRunner<B, typename Resolution::type, Recovery>;

 public:
  static constexpr bool probing = Resolution::probing;
  static constexpr bool recovers = !std::same_as<Recovery, NoRecovery>;

  /// `first` and `scale` are in the back end's memory. `snapshot_bytes()` sizes one snapshot.
  template <std::invocable Size, class... Settings>
  void build([[maybe_unused]] Device<B> const& device, [[maybe_unused]] ProbeFault* first,
             [[maybe_unused]] float const* scale, [[maybe_unused]] Size snapshot_bytes,
             Settings const&... settings) {
    [[maybe_unused]] Recovery const policy = Resolution::recovery_from(settings...);
    if constexpr (probing)
      probes_ = std::make_unique<Probes<B>>(
          ProbeAccess<B>::make(device, capacity(settings...), first, scale));
    if constexpr (recovers) rescuer_ = std::make_unique<Rescue>(device, policy, snapshot_bytes());
  }

  /// What ranks must agree on.
  template <class... Settings>
  static std::string signature(Settings const&... settings) {
    return describe(Resolution::recovery_from(settings...));
  }

  template <class... Settings>
  static std::size_t device_bytes(Settings const&... settings) {
    return probing ? ProbeAccess<B>::bytes(capacity(settings...)) : 0;
  }

  template <class... Settings>
  static std::size_t snapshots(Settings const&... settings) {
    return static_cast<std::size_t>(snapshot_plan(Resolution::recovery_from(settings...)).keep);
  }

  [[nodiscard]] auto& probes() {
    if constexpr (probing) {
      return *probes_;
    } else {
      return probes_;
    }
  }

  void set_micro_batch([[maybe_unused]] std::int64_t batch) {
    if constexpr (probing) ProbeAccess<B>::set_micro_batch(*probes_, batch);
  }

  [[nodiscard]] Rescue& rescuer() const
    requires recovers
  {
    return *rescuer_;
  }

 private:
  template <class... Settings>
  static std::int64_t capacity(Settings const&... settings) {
    return pick<Kind::probing>(settings..., Probing{}).capacity;
  }

  std::conditional_t<probing, std::unique_ptr<Probes<B>>, NoProbes> probes_;
  std::conditional_t<recovers, std::unique_ptr<Rescue>, NoState> rescuer_;
};

}  // namespace keel::detail
