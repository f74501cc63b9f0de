#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <keel/train/detail/recovery/snapshot.hpp>
#include <keel/train/detail/state/step_state.hpp>
#include <keel/train/detail/step/make_parts.hpp>
#include <keel/train/detail/step/record_exchange.hpp>

// NOLINTBEGIN(bugprone-unchecked-optional-access): members are set once, during construction.
namespace keel::detail {

/// A step over whole tensors in the user's own arrays.
template <Backend B>
class OptimizerCore {
 public:
  using backend_type = B;
  static constexpr StepKind kind = StepKind::local;

  template <class... Settings>
  explicit OptimizerCore(B backend, Settings const&... /*settings*/) : device_(backend) {}

  template <class... Settings>
  static void prepare(Settings const&... /*settings*/) {}

  template <std::invocable<Device<B> const&> Work>
  void on_state_device(Work work) const {
    work(device_);
  }

  void start(StepParts parts, StepSettings const& settings, TensorList const& tensors) {
    step_.emplace(std::move(parts), settings, tensors, segments(tensors), -1);
  }

  void rebind(TensorList const& moved) { step_->rebind(moved, segments(moved)); }

  void refresh_masters() {
    step_->refresh_masters();
    step_->refresh_copies([] {});
  }

  void refresh_master(std::size_t tensor) {
    Segment const* const segment = step_->find_segment(tensor);
    if (segment == nullptr) return;
    step_->refresh_master(*segment);
    if (segment->copy.codes != nullptr) step_->refresh_copies([] {});
  }

  void enqueue(Number loss) const {
    step_->measure(&step_->control()->record);
    step_->decide(loss);
    step_->update();
  }

  /// Waits for the last step.
  [[nodiscard]] Progress progress() const {
    Progress latest = step_->progress();
    latest.settle();
    return latest;
  }

  [[nodiscard]] bool will_step() const { return !progress().outcome.fatal; }
  [[nodiscard]] StepReport report_of(Progress const& now) const { return step_->describe(now); }

  [[nodiscard]] std::unique_ptr<RunState> state(ProgressCodec codec) {
    return std::make_unique<StepState<B>>(device_, *step_, codec);
  }

  [[nodiscard]] std::size_t snapshot_bytes() const {
    return bytes_of_snapshot(step_->segments(), step_->groups(), step_->format(), false, 0, 1);
  }

  /// Each rank holds its tensors whole.
  static void merge_shards(std::span<GradRecord> /*records*/) {}

  [[nodiscard]] Device<B> const& device() const { return device_; }
  [[nodiscard]] Step& step() { return *step_; }
  [[nodiscard]] ProbeFault* probe_fault() const { return &step_->control()->probe; }
  [[nodiscard]] float const* loss_scale_ptr() const { return step_->loss_scale_ptr(); }

 protected:
  [[nodiscard, gnu::cold]] std::vector<Segment> segments(TensorList const& tensors) const {
    std::vector<Segment> rows = whole_segments(tensors);
    for (Tensor const& tensor : tensors.all()) {
      if (tensor.options.frozen) continue;
      device_.check(tensor.weight_region());
      device_.check(tensor.grad_region());
    }
    return rows;
  }

  Device<B> device_;
  std::optional<Step> step_;
};

/// The same for ranks that hold different tensors, and reach one verdict.
template <Backend B>
class SharedOptimizerCore : public OptimizerCore<B> {
  using OptimizerCore<B>::step_;

 public:
  static constexpr StepKind kind = StepKind::shared;

  template <class... Settings>
  explicit SharedOptimizerCore(B backend, Settings const&... settings)
      : OptimizerCore<B>(backend),
        comm_(backend, communicator_for<B>(settings...)),
        records_(comm_) {}
  SharedOptimizerCore(SharedOptimizerCore const&) = delete;
  SharedOptimizerCore& operator=(SharedOptimizerCore const&) = delete;
  ~SharedOptimizerCore() { comm_.abandon(); }

  void start(StepParts parts, StepSettings const& settings, TensorList const& tensors) {
    step_.emplace(std::move(parts), settings, tensors, counted_once(tensors), comm_.rank());
  }

  void rebind(TensorList const& moved) { step_->rebind(moved, counted_once(moved)); }

  void enqueue(Number loss) const {
    StepRecord* const own = records_.own();
    step_->measure(&own->grads);
    if (loss.given) records_.add_loss(&own->loss, loss, 1, 0, comm_.rank());
    comm_.main().copy(&own->last_update, &step_->layout().progress->summary,
                      sizeof(ElementSummary));
    if (step_->layout().fp8.size > 0) {
      step_->review_casts();
      comm_.main().copy(&own->casts, &step_->control()->casts, sizeof(CastFinding));
    }
    SharedFacts const facts{records_.exchange(), nullptr};
    step_->decide({}, &facts);
    step_->update();
  }

  /// A rank's own findings are fatal only once all ranks know of them.
  [[nodiscard]] Progress progress() {
    Progress const latest = step_->progress();
    comm_.check();
    return latest;
  }

  [[nodiscard]] bool will_step() { return !progress().outcome.fatal; }

  [[nodiscard]] std::unique_ptr<RunState> state(ProgressCodec codec) {
    return std::make_unique<RankState<B>>(comm_, *step_, codec);
  }

  /// Tensors and groups are each rank's own affair.
  [[nodiscard]] static std::string describe() { return {}; }

  [[nodiscard]] ProcessGroup<B>& comm() { return comm_; }
  [[nodiscard]] ProbeFault* probe_fault() const { return &records_.own()->probe; }

 private:
  [[nodiscard]] std::vector<Segment> counted_once(TensorList const& tensors) const {
    std::vector<Segment> rows = this->segments(tensors);
    for (Segment& row : rows) {
      Tensor const& tensor = tensors.all()[static_cast<std::size_t>(row.tensor)];
      int const counter = tensor.options.counted_on;
      if (counter < 0 || counter >= comm_.world()) {
        refuse("'", tensor.name, "' is counted on rank ", counter, " in a world of ",
               comm_.world());
      }
      row.in_norm = !tensor.options.replicated || counter == comm_.rank();
    }
    return rows;
  }

  ProcessGroup<B> comm_;
  RecordExchange<B> records_;
};

}  // namespace keel::detail
// NOLINTEND(bugprone-unchecked-optional-access)
