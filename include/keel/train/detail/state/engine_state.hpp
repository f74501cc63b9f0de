#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <keel/train/detail/sharding/sharded_model.hpp>
#include <keel/train/detail/state/step_state.hpp>

namespace keel::detail {

/// Adds to a step's state the engine's sharding, its frozen tensors and its place in the data.
template <Backend B, std::destructible Core>
class EngineState final : public RankState<B> {
  using Base = RankState<B>;

 public:
  EngineState(Core& core, ProgressCodec codec)
      : Base(core.comm(), core.step(), codec), core_(core) {}

  [[nodiscard]] bool ranks_differ() const override { return false; }

  /// The outer momentum of local steps is one more slot, after the rule's.
  [[nodiscard]] int slots_of(std::size_t tensor) const override {
    bool const outer = core_.has_outer_momentum() && !this->tensors().all()[tensor].options.frozen;
    return Base::slots_of(tensor) + (outer ? 1 : 0);
  }

  [[nodiscard]] std::vector<TensorSlice> slices() const override {
    ShardedModel<B> const& model = core_.model();
    std::vector<TensorSlice> list = Base::slices();
    // The step's segments come first.
    for (std::size_t i = 0; Segment const& segment : core_.step().segments()) {
      if (segment.count == 0 || !core_.has_outer_momentum()) continue;
      auto const slot = static_cast<std::size_t>(this->groups().of(segment).slots);
      list[i++].slots[slot] = {core_.meetings().momentum(segment)};
    }
    for (TensorSlice& slice : list) {
      bool const frozen = model.tensors.all()[slice.tensor].options.frozen;
      slice.everywhere = frozen || !model.plan.shards_state();
      slice.on_host = !frozen && model.plan.offload;
    }
    for (std::size_t b = 0; b < model.layout.buckets().size(); ++b) {
      Bucket const& bucket = model.layout.buckets()[b];
      Strip const& strip = model.layout.strips()[bucket.strip];
      if (!strip.frozen || strip.borrowed) continue;
      bool const whole = !model.plan.shards_weights();
      for (Piece const& piece : model.plan.resident(bucket)) {
        if (piece.count == 0) continue;
        list.push_back(
            {piece.tensor,
             piece.offset,
             piece.count,
             whole,
             false,
             {model.arrays.buckets[b].device[Form::weights].at(piece.place), strip.weight_type},
             {},
             {},
             {}});
      }
    }
    return list;
  }

  void require_values(char const* call) const override { core_.require_values(call); }

  [[nodiscard]] Counters counters() override {
    require_values("save");
    Counters all = Base::counters();
    cursor().fields(WriteFields{all, "data."});
    if (core_.has_outer_momentum()) all["outer.slots"] = "1";
    return all;
  }

  [[nodiscard]] std::string settings() const override {
    return Base::settings() + core_.describe_plan();
  }

  [[nodiscard]] std::vector<std::string> check(Counters const& saved) const override {
    std::vector<std::string> notes = Base::check(saved);
    Cursor const was = read_cursor(saved);
    Cursor const now = cursor();
    if (was.size != now.size && was.position > 0) {
      refuse("the saved run had taken ", was.position, " samples of data with the size ", was.size,
             ", but the program's has the size ", now.size,
             "; load with the option restart_data, or allow_other_data to keep the position");
    }
    if (was.seed != now.seed)
      notes.push_back(concat("the data's seed is the saved run's, ", was.seed, ", not ", now.seed));
    if (core_.data().left_in_epoch(was.position) == 0)
      notes.emplace_back("the last epoch is over, so no step is left; see the option restart_data");
    return notes;
  }

  void set_counters(Counters const& saved) override {
    Base::set_counters(saved);
    Cursor const place = read_cursor(saved);
    core_.resume(place.position, static_cast<std::uint64_t>(place.seed));
  }

  [[nodiscard]] bool is_held(std::size_t tensor) const override {
    return !core_.model().has_gradient[tensor];
  }
  void hold(std::size_t tensor) override { core_.parts().model.set_has_gradient(tensor, false); }

  void set_scale(Counters const& other, float expected) override {
    Base::set_scale(other, expected);
    core_.parts().steps.send_scale();
  }

  void set_scale_histories(Counters const& saved) override {
    core_.parts().steps.set_scale_histories(saved);
  }

 private:
  void distribute_weights(bool complete) override {
    core_.step().note_load();
    core_.distribute_weights(complete);
  }

  struct Cursor {
    std::int64_t position;
    std::int64_t seed;
    std::int64_t size;

    void fields(FieldVisitor auto&& field) {
      field("position", position);
      field("seed", seed);
      field("size", size);
    }
  };

  [[nodiscard]] Cursor cursor() const {
    return {core_.window().first, static_cast<std::int64_t>(core_.data().seed), core_.data().size};
  }

  [[nodiscard]] Cursor read_cursor(Counters const& saved) const {
    Cursor place{0, cursor().seed, cursor().size};
    place.fields(ReadFields{saved, "data."});
    check_counter("the position in the data", place.position);
    return place;
  }

  Core& core_;
};

}  // namespace keel::detail
