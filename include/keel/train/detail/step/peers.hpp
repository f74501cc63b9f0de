#pragma once

#include <concepts>
#include <memory>
#include <string>

#include <keel/comm/detail/agreement.hpp>
#include <keel/train/detail/step/record_exchange.hpp>
#include <keel/train/detail/step/signature.hpp>
#include <keel/train/step.hpp>

namespace keel::detail {

/// Joins the optimizers of ranks that hold different tensors, so that they reach one verdict.
template <Backend B>
class Peers {
 public:
  template <Communicator<B> C>
  Peers(B backend, C const& communicator) : comm_(backend, communicator), records_(comm_) {}
  Peers(Peers const&) = delete;
  Peers& operator=(Peers const&) = delete;
  ~Peers() { comm_.abandon(); }

  [[nodiscard]] ProcessGroup<B>& comm() { return comm_; }

  [[nodiscard]] ProbeFault* probe_fault() const { return &records_.own()->probe; }

  /// Builds this rank's step, refusing on all ranks what is bad on any or differs between them.
  template <std::invocable Build, std::invocable Signature>
  auto build(Build build_step, Signature lines) {
    using Built = decltype(build_step());
    std::unique_ptr<Built> step;
    succeed_together(comm_, [&] { step = std::make_unique<Built>(build_step()); });
    require_agreement(comm_, lines());
    return std::move(*step);
  }

  void count_once(TensorList const& tensors, std::span<Segment> segments) const {
    for (Segment& segment : segments) {
      Tensor const& tensor = tensors.all()[static_cast<std::size_t>(segment.tensor)];
      int const counter = tensor.options.counted_on;
      if (counter < 0 || counter >= comm_.world()) {
        refuse("'", tensor.name, "' is counted on rank ", counter, " in a world of ",
               comm_.world());
      }
      segment.in_norm = !tensor.options.replicated || counter == comm_.rank();
    }
  }

  template <Element T, PolicySet P>
  void decide(Step<B, T, P> const& step, Number loss) const {
    step.measure(&records_.own()->grads);
    if (loss.given) records_.add_loss(&records_.own()->loss, loss, 1, 0, comm_.rank());
    comm_.main().copy(&records_.own()->last_update, &step.control()->progress.summary,
                      sizeof(ElementSummary));
    step.decide(SharedFacts{records_.exchange(), nullptr, 0});
  }

 private:
  ProcessGroup<B> comm_;
  RecordExchange<B> records_;
};

}  // namespace keel::detail
