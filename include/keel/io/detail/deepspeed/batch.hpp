#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include <keel/io/detail/deepspeed/source.hpp>

namespace keel::detail::deepspeed {

/// DeepSpeed's rule: global = micro x accumulation x world. Here it need not divide.
class BatchTriple {
 public:
  explicit BatchTriple(Source& source) : source_(source), world_(source.options.world) {
    for (Term* term : terms()) {
      term->open = source.is_auto(term->key);
      Found const found = source.find<std::int64_t>(term->key, 0, term->field);
      bool const forced = (source.options.overrides.*term->field).has_value();
      if (forced || found.origin == Origin::file) term->set(found.value, found.origin);
    }
    // What the file says comes first, so defaults fill no more than it leaves undetermined.
    fill(true);
    if (!global_.known() && !(micro_.known() && !steps_.open)) fill(false);
  }

  LockedGlobalBatch resolve() {
    if (global_.known()) {
      from_global();
    } else if (micro_.known() && !steps_.open) {
      from_micro();
    } else if (!global_.open && !micro_.open && !steps_.open && !source_.options.allow_unresolved) {
      refuse("there is no batch size: give ", global_.key, " or ", micro_.key);
    }
    for (Term const* term : terms()) {
      auto const usual = source_.options.defaults.*term->field;
      if (source_.is_auto(term->key) && term->origin == Origin::implied && usual &&
          usual != term->value) {
        source_.warn(term->key, " is \"auto\", and the other batch settings make it ", term->value,
                     ", not the program's ", *usual);
      }
      source_.record(term->key, Found{term->value, term->origin});
    }
    if (global_.value > max_window) {
      source_.warn("a global batch of ", global_.value,
                   " samples is more than an engine takes, which is 2^30");
    }
    // keel takes the mean, which is the sum only on one rank.
    if (source_.choice("gradient_allreduce_op", {"mean", "sum"}) == "sum" && world_ > 1) {
      refuse("gradient_allreduce_op is \"sum\", which makes gradients ", world_,
             " times their mean, and keel has only the mean; leaving it out would change the "
             "mathematics");
    }
    constexpr char const* drop_key = "dataloader_drop_last";
    return {.samples = global_.value,
            .micro = micro_.value,
            .drop_last = source_.has(drop_key) && source_.flag(drop_key, false)};
  }

 private:
  /// Far past what an engine takes, so that a plan can still say what the file asks for.
  static constexpr std::int64_t max_samples = std::int64_t{1} << 40;

  struct Term {
    std::string_view key;
    Field<std::int64_t> field;
    std::int64_t value = 1;
    Origin origin = Origin::unresolved;
    bool open = false;  ///< It is "auto", and has no value yet.

    [[nodiscard]] bool known() const { return origin != Origin::unresolved; }

    void set(std::int64_t given, Origin from) {
      check_range(key, given, 1, max_samples);
      value = given;
      origin = from;
      open = false;
    }
  };

  std::array<Term*, 3> terms() { return {&global_, &micro_, &steps_}; }

  void fill(bool only_auto) {
    for (Term* term : terms()) {
      if (global_.known() + micro_.known() + steps_.known() >= 2) return;
      auto const usual = source_.options.defaults.*term->field;
      if (usual && !term->known() && (term->open || !only_auto)) term->set(*usual, Origin::program);
    }
  }

  void from_global() {
    std::int64_t const share = ceil_div(global_.value, world_);
    if (!micro_.known()) {
      bool const guess = !steps_.known() && (micro_.open || steps_.open);
      micro_.value = ceil_div(share, steps_.value);
      if (guess) return;
      micro_.origin = Origin::implied;
    }
    std::int64_t const rounds = ceil_div(share, micro_.value);
    bool const other_steps = steps_.known() && rounds != steps_.value;
    bool const exact =
        !other_steps && share * world_ == global_.value && rounds * micro_.value == share;
    if (!exact && steps_.known() && micro_.origin != Origin::implied) {
      source_.warn("the batch keys disagree: ", global_.key, " ", global_.value, " is not ",
                   micro_.key, " ", micro_.value, " x ", steps_.key, " ", steps_.value, " x ",
                   world_, " rank(s); ", global_.key, " wins, and takes ", rounds, " round(s)");
    } else if (!exact) {
      source_.warn(
          global_.key, " ", global_.value, " does not divide evenly among ", world_,
          " rank(s) with these batch keys, which DeepSpeed refuses; keel runs it exactly, in ",
          rounds, " round(s) of micro-batches of up to ", micro_.value);
    }
    if (!steps_.known() || other_steps) steps_.set(rounds, Origin::implied);
  }

  void from_micro() {
    if (!steps_.known()) steps_.set(1, Origin::implied);
    if (micro_.value > max_samples / world_ / steps_.value) {
      refuse(micro_.key, " ", micro_.value, " x ", steps_.key, " ", steps_.value, " x ", world_,
             " rank(s) is more than 2^40 samples");
    }
    global_.set(micro_.value * steps_.value * world_, Origin::implied);
    source_.warn("with no ", global_.key, ", the global batch follows the world size: it is ",
                 global_.value, " on ", world_, " rank(s); give ", global_.key, " to lock it");
  }

  Source& source_;
  std::int64_t world_;
  Term global_{"train_batch_size", &DeepSpeedValues::global_batch};
  Term micro_{"train_micro_batch_size_per_gpu", &DeepSpeedValues::micro_batch};
  Term steps_{"gradient_accumulation_steps", &DeepSpeedValues::accumulation};
};

}  // namespace keel::detail::deepspeed
