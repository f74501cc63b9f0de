#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>

#include <keel/policy/any_scale.hpp>
#include <keel/policy/clip.hpp>
#include <keel/policy/detail/describe.hpp>
#include <keel/policy/peer_schedules.hpp>
#include <keel/policy/plan.hpp>
#include <keel/policy/rules.hpp>
#include <keel/policy/sharding.hpp>

// Models whose kind is chosen at run time, so that flags and files do not multiply optimizer types.
namespace keel {

/// Any of keel's schedules, `Counted` or not.
class AnySchedule {
 public:
  AnySchedule(ConstantRate const& s = {}) : constant_(s) {}
  AnySchedule(LinearDecay const& s) : kind_(Kind::linear), linear_(s) {}
  AnySchedule(CosineDecay const& s) : kind_(Kind::cosine), cosine_(s) {}
  AnySchedule(PolynomialDecay const& s) : kind_(Kind::polynomial), polynomial_(s) {}
  AnySchedule(InverseSqrtDecay const& s) : kind_(Kind::inverse_sqrt), inverse_sqrt_(s) {}
  AnySchedule(DeepSpeedSchedule const& s) : kind_(Kind::deepspeed), deepspeed_(s) {}
  AnySchedule(WarmupStableDecay const& s) : kind_(Kind::stable), stable_(s) {}
  /// @throws std::invalid_argument if its schedule already counts another unit.
  template <std::convertible_to<AnySchedule> S>
  AnySchedule(Counted<S> const& s) : AnySchedule(s.schedule) {
    if (detail::schedule_unit(s.schedule) != ScheduleUnit::updates) s.validate();
    unit_ = s.unit;
  }

 private:
  enum class Kind : std::uint8_t {
    constant,
    linear,
    cosine,
    polynomial,
    inverse_sqrt,
    deepspeed,
    stable
  };

  KEEL_DETAIL_ANY_SPACE
  template <std::invocable<ConstantRate const&> F>
  KEEL_HD auto visit(F f) const {
    if (kind_ == Kind::linear) return f(linear_);
    if (kind_ == Kind::cosine) return f(cosine_);
    if (kind_ == Kind::polynomial) return f(polynomial_);
    if (kind_ == Kind::inverse_sqrt) return f(inverse_sqrt_);
    if (kind_ == Kind::deepspeed) return f(deepspeed_);
    if (kind_ == Kind::stable) return f(stable_);
    return f(constant_);
  }

  Kind kind_ = Kind::constant;
  ScheduleUnit unit_ = ScheduleUnit::updates;
  ConstantRate constant_;
  LinearDecay linear_;
  CosineDecay cosine_;
  PolynomialDecay polynomial_;
  InverseSqrtDecay inverse_sqrt_;
  DeepSpeedSchedule deepspeed_;
  WarmupStableDecay stable_;

 public:
  void validate() const {
    visit([](auto const& schedule) { schedule.validate(); });
  }
  [[nodiscard]] std::string describe() const {
    return visit([this](auto const& schedule) { return Counted{unit_, schedule}.describe(); });
  }
  /// The update at which its decay ends, or 0 if it has no end.
  [[nodiscard]] std::int64_t total() const {
    return visit([](auto const& schedule) { return detail::schedule_end(schedule); });
  }
  /// The unit of its lengths.
  [[nodiscard]] KEEL_HD ScheduleUnit counts() const { return unit_; }
  /// Whether it holds a `WarmupStableDecay` that allows `start_decay`.
  [[nodiscard]] bool can_start_decay() const {
    return visit([](auto const& schedule) { return detail::can_start_decay(schedule); });
  }
  /// That one's.
  [[nodiscard]] KEEL_HD WarmupStableDecay decaying_from(std::int64_t count) const {
    return stable_.decaying_from(count);
  }
  [[nodiscard]] KEEL_HD double rate_factor(std::int64_t update) const {
    return visit([update](auto const& schedule) { return schedule.rate_factor(update); });
  }
};

/// `NoClip`, `ClipNorm` or `ZClip`.
class AnyClip {
 public:
  AnyClip(NoClip /*policy*/ = {}) {}
  AnyClip(ClipNorm const& policy) : kind_(Kind::norm), norm_(policy) {}
  AnyClip(ZClip const& policy) : kind_(Kind::z), z_(policy) {}

  /// It is saved as the held policy's own is, so either type opens the other's checkpoints.
  struct State {
    bool used;
    ZClip::State history;

    void fields(FieldVisitor auto&& field) {
      if (used) history.fields(field);
    }
  };

  void validate() const {
    norm_.validate();
    z_.validate();
  }
  [[nodiscard]] char const* name() const {
    if (kind_ == Kind::z) return ZClip::name();
    return kind_ == Kind::norm ? "ClipNorm" : NoClip::name();
  }
  [[nodiscard]] std::string describe() const {
    if (kind_ == Kind::z) return z_.describe();
    return kind_ == Kind::norm ? norm_.describe() : detail::describe(NoClip{});
  }

  [[nodiscard]] KEEL_HD State start() const { return {kind_ == Kind::z, ZClip::start()}; }

  [[nodiscard]] KEEL_HD double clip_factor(State& state, StepFacts const& facts) const {
    if (kind_ == Kind::z) return z_.clip_factor(state.history, facts);
    return kind_ == Kind::norm ? norm_.clip_factor(facts) : NoClip::clip_factor(facts);
  }

  /// The factor of a run's first step.
  [[nodiscard]] KEEL_HD double clip_factor(StepFacts const& facts) const {
    State fresh = start();
    return clip_factor(fresh, facts);
  }

 private:
  enum class Kind : std::uint8_t { none, norm, z };

  Kind kind_ = Kind::none;
  ClipNorm norm_;
  ZClip z_;
};

/// Any batch size policy, the user's own included.
class AnyBatchSize {
 public:
  Dataset data;    ///< A copy of the held policy's.
  bool drop_last;  ///< The same, or false.

  template <class P>
    requires(!std::same_as<P, AnyBatchSize> && BatchSizePolicy<P>)
  AnyBatchSize(P const& policy)
      : data(policy.data),
        drop_last(detail::drops_last(policy)),
        held_(std::make_shared<Held<P>>(policy)) {}

  void validate() const { held_->validate(); }
  [[nodiscard]] std::string describe() const {
    return held_->describe() + data.describe() + (drop_last ? "drop_last = 1\n" : "");
  }

  /// Sets the seed of `data` and of the held policy's, which may look samples up itself.
  void set_seed(std::uint64_t seed) {
    if (seed != data.seed) held_ = held_->with_seed(seed);
    data.seed = seed;
  }

  [[nodiscard]] std::int64_t window_size(std::int64_t position, std::int64_t available,
                                         int world) const {
    return held_->window_size(position, available, world);
  }
  [[nodiscard]] std::int64_t micro_size(std::int64_t position, std::int64_t available) const {
    return held_->micro_size(position, available);
  }

 private:
  struct Interface {
    virtual ~Interface() = default;
    virtual void validate() const = 0;
    [[nodiscard]] virtual std::shared_ptr<Interface const> with_seed(std::uint64_t) const = 0;
    [[nodiscard]] virtual std::string describe() const = 0;
    [[nodiscard]] virtual std::int64_t window_size(std::int64_t, std::int64_t, int) const = 0;
    [[nodiscard]] virtual std::int64_t micro_size(std::int64_t, std::int64_t) const = 0;
  };

  template <BatchSizePolicy P>
  struct Held final : Interface {
    P policy;

    explicit Held(P given) : policy(std::move(given)) {}
    void validate() const override { detail::validate_plan(policy); }
    [[nodiscard]] std::shared_ptr<Interface const> with_seed(
        [[maybe_unused]] std::uint64_t seed) const override {
      auto copy = std::make_shared<Held>(policy);
      if constexpr (requires { copy->policy.data.seed = seed; }) copy->policy.data.seed = seed;
      return copy;
    }
    [[nodiscard]] std::string describe() const override { return detail::describe(policy); }
    [[nodiscard]] std::int64_t window_size(std::int64_t position, std::int64_t available,
                                           int world) const override {
      return policy.window_size(position, available, world);
    }
    [[nodiscard]] std::int64_t micro_size(std::int64_t position,
                                          std::int64_t available) const override {
      return policy.micro_size(position, available);
    }
  };

  std::shared_ptr<Interface const> held_;
};

static_assert(Schedule<AnySchedule> && ClipPolicy<AnyClip> && BatchSizePolicy<AnyBatchSize>);

}  // namespace keel
