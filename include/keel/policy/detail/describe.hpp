#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <keel/policy/batch_size.hpp>
#include <keel/policy/clip.hpp>
#include <keel/policy/detail/lines.hpp>
#include <keel/policy/rules.hpp>
#include <keel/policy/schedule.hpp>
#include <keel/policy/sharding.hpp>

// The settings of rules, schedules and plans. See lines.hpp.
namespace keel::detail {

template <AdamSettings R>
std::string describe_adam(std::string_view type, R const& r) {
  return lines(type, {{"lr", r.lr},
                      {"beta1", r.beta1},
                      {"beta2", r.beta2},
                      {"eps", r.eps},
                      {"weight_decay", r.weight_decay}});
}
inline std::string describe(AdamW const& r) { return describe_adam("AdamW", r); }
inline std::string describe(Adam const& r) { return describe_adam("Adam", r); }
inline std::string describe(Sgd const& r) {
  return lines("Sgd", {{"lr", r.lr},
                       {"momentum", r.momentum},
                       {"weight_decay", r.weight_decay},
                       {"nesterov", r.nesterov}});
}
inline std::string describe(Lion const& r) {
  return lines(
      "Lion",
      {{"lr", r.lr}, {"beta1", r.beta1}, {"beta2", r.beta2}, {"weight_decay", r.weight_decay}});
}

inline std::string describe(NoClip const& /*c*/) { return "the policy NoClip\n"; }
inline std::string describe(ClipNorm const& c) {
  return lines("ClipNorm", {{"max_norm", c.max_norm}});
}

template <WarmsUp S>
std::string describe_schedule(std::string_view type, S const& s) {
  std::string text = lines(type, {{"warmup", s.warmup}, {"start", s.start}});
  if constexpr (requires { s.total; })
    text += lines(type, {{"total", s.total}, {"floor", s.floor}});
  if constexpr (requires { s.power; }) text += lines(type, {{"power", s.power}});
  return text;
}
inline std::string describe(ConstantRate const& s) { return describe_schedule("ConstantRate", s); }
inline std::string describe(LinearDecay const& s) { return describe_schedule("LinearDecay", s); }
inline std::string describe(CosineDecay const& s) { return describe_schedule("CosineDecay", s); }
inline std::string describe(PolynomialDecay const& s) {
  return describe_schedule("PolynomialDecay", s);
}
inline std::string describe(InverseSqrtDecay const& s) {
  return describe_schedule("InverseSqrtDecay", s);
}

inline std::string describe(Dataset const& d) {
  return lines("Dataset",
               {{"size", d.size}, {"epochs", d.epochs}, {"shuffle", d.shuffle}, {"seed", d.seed}});
}
inline std::string describe(FixedAccumulation const& b) {
  return lines("FixedAccumulation", {{"steps", b.steps}, {"micro", b.micro}});
}
inline std::string describe(LockedGlobalBatch const& b) {
  return lines("LockedGlobalBatch", {{"samples", b.samples}, {"micro", b.micro}});
}
inline std::string describe(RampUp const& b) {
  return lines("RampUp", {{"start", b.start},
                          {"samples", b.samples},
                          {"increment", b.increment},
                          {"ramp_samples", b.ramp_samples},
                          {"micro", b.micro}});
}
inline std::string describe(TokenBudget const& b) {
  std::uint64_t digest = 0;
  for (std::int32_t const length : b.lengths)
    digest = mix(digest, static_cast<std::uint64_t>(length));
  return lines("TokenBudget", {{"tokens", b.tokens},
                               {"micro_tokens", b.micro_tokens},
                               {"padded", b.padded},
                               {"lengths (digest)", digest}});
}

inline std::string describe(Sharding const& s) {
  return lines("Sharding", {{"stage", s.stage},
                            {"reduction", s.reduction == Reduction::plain ? "plain" : "ordered"},
                            {"offload", s.offload},
                            {"bucket_elements", s.bucket_elements},
                            {"digest_every", s.digest_every}});
}

}  // namespace keel::detail
