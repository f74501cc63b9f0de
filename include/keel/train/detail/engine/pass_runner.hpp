#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include <keel/train/detail/sharding/reducer.hpp>
#include <keel/train/detail/sharding/weight_store.hpp>
#include <keel/train/detail/step/record_exchange.hpp>
#include <keel/train/pass.hpp>

namespace keel::detail {

/// Makes the same collectives in the same order on every rank, whichever units a model opens.
///
/// A pass is a fixed list of visits: each unit's forward, as often as the options say, and then
/// each one's backward. A visit that the model leaves out is replayed when it opens a later one,
/// and an idle rank replays them all.
template <Backend B, Element T>
class PassRunner final : public PassDriver {
 public:
  PassRunner(ShardedModel<B> const& model, RecordExchange<B> const& records,
             WeightStore<B, T>& store, std::int64_t forward_passes)
      : model_(model),
        records_(records),
        store_(store),
        reducer_(model, records.own()),
        units_(model.layout.units().size() - 1),
        forward_visits_(units_ * static_cast<std::size_t>(forward_passes)),
        used_in_pass_(tensors().size()),
        used_in_window_(tensors().size()) {}

  [[nodiscard]] bool running() const { return mode_ != Mode::none; }

  void set_scales(TensorScale* scales) { scales_ = scales; }

  /// What the user's `Pass` is to hold.
  [[nodiscard]] std::shared_ptr<void> lease() {
    auto held = std::make_shared<char>();
    lease_ = held;
    return held;
  }

  /// Whether the user's `Pass` has gone without finishing.
  [[nodiscard]] bool dropped() const { return mode_ == Mode::training && lease_.expired(); }

  /// Makes the rest of the pass's collectives, on whatever the buffers hold.
  void abandon() {
    weight_ = 0;
    samples_ = 0;
    finish(0.0);
  }

  /// Drops what it knows of the back end's buffers, and any update that it has begun: for work that
  /// goes into a graph, or that a graph has done.
  void forget() {
    mode_ = Mode::none;
    std::ranges::fill(used_in_window_, 0.0F);
    reducer_.forget_usage();
    store_.invalidate();
  }

  /// Where a weight that is given by address must lie.
  [[nodiscard]] float* own_weight() const { return reducer_.own_weight(); }

  void begin_round(Round const& round, Number weight, std::int64_t samples) {
    weight_ = weight;
    samples_ = samples;
    for (std::size_t i = 0; i < tensors().size(); ++i) used_in_pass_[i] = !tensors()[i].declared;
    begin(Mode::training);
    reducer_.begin_round(round, weight);
  }

  void begin_evaluation() { begin(Mode::evaluating); }

  void end_evaluation() {
    advance(visits());
    mode_ = Mode::none;
  }

  void end_window() {
    reducer_.sum_usage(used_in_window_);
    std::ranges::fill(used_in_window_, 0.0F);
  }

  void open(std::string_view name, bool backward) override {
    require(running(), "this pass has finished");
    std::size_t const unit = model_.layout.unit_named(name);
    require(unit != 0, "the root unit is always open, and has no scope");
    require(!backward || mode_ == Mode::training, "an evaluation has no backward pass");
    if (scopes_ > 0 && unit == open_unit() && !backward) {
      ++scopes_;
      return;
    }
    std::size_t visit = backward ? forward_visits_ + units_ - unit : unit - 1;
    while (!backward && visit < entered_ && visit + units_ < forward_visits_) visit += units_;
    if (visit < entered_) {
      refuse("the ", backward ? "backward" : "forward", " scope of unit '", name,
             "' is out of order after unit '", name_of(open_unit()),
             "': units open in declared order, as often as Options.forward_passes says, and then "
             "once in reverse");
    }
    advance(visit);
    enter();
    store_.await(unit);
    if (backward) model_.comm.await(mark_of(Mark::root_grads, unit));
    scopes_ = 1;
  }

  // The reduction starts at the next call, because it can throw and a destructor must not.
  void close() noexcept override { --scopes_; }

  void const* weights(std::size_t tensor, DType type) override {
    check_lent(tensor, type, false);
    return store_.weights(tensor, Form::weights);
  }

  Fp8Weights fp8_weights(std::size_t tensor) override {
    check_lent(tensor, {}, false);
    return fp8_weights_of(tensors()[tensor], store_.weights(tensor, Form::fp8_codes),
                          store_.weights(tensor, Form::block_scales), scales_);
  }

  [[nodiscard]] ScaleArrays scales() const override {
    require(running(), "this pass has finished");
    return {scales_, mode_ == Mode::training && counts() ? records_.own_counts() : nullptr};
  }

  void* grad(std::size_t index, DType type) override {
    std::size_t const unit = check_lent(index, type, true);
    Tensor const& tensor = tensors()[index];
    if (tensor.options.frozen) return nullptr;
    if (!tensor.declared) return tensor.grads;
    used_in_pass_[index] = true;
    // Awaited only now, so that the last round's reduction overlaps this round's forward pass.
    if (unit == 0) model_.comm.await(Mark::root_grads);
    return tensor.count > 0 ? reducer_.gradient(index) : nullptr;
  }

  void mark_unused(std::size_t tensor) override { used_in_pass_[tensor] = false; }

  void finish(Number loss) override {
    require(running(), "this pass has finished");
    require(mode_ == Mode::training, "an evaluation returns its loss, and does not call finish");
    require(loss.given, "finish needs the micro-batch's mean loss");
    loss.check(model_.comm.main(), "the loss");
    advance(visits());
    records_.add_loss(&records_.own()->loss, loss, weight_, samples_, reducer_.own_batch());
    reducer_.reduce(0);
    if (std::ranges::any_of(model_.layout.strips(), &Strip::borrowed))
      model_.comm.await(Mark::root_grads);
    for (std::size_t i = 0; i < tensors().size(); ++i) {
      Tensor const& tensor = tensors()[i];
      bool const has_buffer = !tensor.options.frozen && model_.has_gradient[i] &&
                              (tensor.declared || tensor.grads != nullptr);
      if (counts() && used_in_pass_[i] && has_buffer) used_in_window_[i] = 1;
    }
    mode_ = Mode::none;
  }

  [[nodiscard]] TensorList const& list() const override { return model_.tensors; }

 private:
  enum class Mode : std::uint8_t { none, training, evaluating };

  static void require(bool holds, char const* otherwise) {
    if (!holds) refuse(otherwise);
  }

  /// Whether the pass has tokens, as far as the host knows.
  [[nodiscard]] bool counts() const { return weight_.address != nullptr || weight_.value > 0; }

  [[nodiscard]] std::vector<Tensor> const& tensors() const { return model_.tensors.all(); }
  [[nodiscard]] std::string const& name_of(std::size_t unit) const {
    return model_.layout.units()[unit].name;
  }
  [[nodiscard]] std::size_t visits() const {
    return forward_visits_ + (mode_ == Mode::training ? units_ : 0);
  }
  [[nodiscard]] std::size_t unit_at(std::size_t visit) const {
    return visit < forward_visits_ ? visit % units_ + 1 : forward_visits_ + units_ - visit;
  }
  [[nodiscard]] std::size_t open_unit() const { return unit_at(entered_ - 1); }

  void begin(Mode mode) {
    mode_ = mode;
    entered_ = left_ = 0;
    store_.fetch(0);
    if (units_ > 0) store_.fetch(1);
    store_.await(0);
  }

  /// Asks for the next visit's weights, unless they would overwrite its own.
  void enter() {
    std::size_t const unit = unit_at(entered_);
    store_.fetch(unit);
    if (++entered_ == visits()) return;
    std::size_t const next = unit_at(entered_);
    if (ShardBuffers::buffer_of(next) != ShardBuffers::buffer_of(unit)) store_.fetch(next);
  }

  /// Completes every visit before `visit`.
  void advance(std::size_t visit) {
    if (scopes_ > 0) refuse("the scope of unit '", name_of(open_unit()), "' is still open");
    for (; left_ < visit; ++left_) {
      if (entered_ == left_) enter();
      if (left_ >= forward_visits_) reducer_.reduce(unit_at(left_));
    }
  }

  /// Returns the tensor's unit.
  std::size_t check_lent(std::size_t index, std::optional<DType> type, bool gradient) const {
    require(running(), "this pass has finished");
    require(index < tensors().size(), "this Param is not one of the engine's");
    require(!gradient || mode_ == Mode::training, "an evaluation has no gradients");
    Tensor const& tensor = tensors()[index];
    if (DType const held = gradient ? tensor.grad_type : tensor.weight_type; type && type != held) {
      refuse("'", tensor.name, "' is ", keel::name_of(held), ", but was asked for as ",
             keel::name_of(*type));
    }
    std::size_t const unit = model_.layout.strips()[model_.layout.placement(index).strip].unit;
    if (unit != 0 &&
        (scopes_ == 0 || unit != open_unit() || (gradient && entered_ <= forward_visits_))) {
      refuse("'", tensor.name, "' needs ", gradient ? "the backward" : "a", " scope of unit '",
             name_of(unit), "'");
    }
    return unit;
  }

  ShardedModel<B> const& model_;
  RecordExchange<B> const& records_;
  WeightStore<B, T>& store_;
  Reducer<B, T> reducer_;
  std::size_t units_;
  std::size_t forward_visits_;
  TensorScale* scales_ = nullptr;
  std::weak_ptr<void> lease_;
  Mode mode_ = Mode::none;
  std::size_t entered_ = 0;
  std::size_t left_ = 0;
  int scopes_ = 0;
  Number weight_ = 0;
  std::int64_t samples_ = 0;
  std::vector<bool> used_in_pass_;
  std::vector<float> used_in_window_;
};

}  // namespace keel::detail
