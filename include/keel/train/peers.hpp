#pragma once

#include <concepts>
#include <memory>
#include <string>

#include <keel/comm/agreement.hpp>
#include <keel/train/ledger.hpp>
#include <keel/train/signature.hpp>
#include <keel/train/step.hpp>

namespace keel::detail {

/// Joins the optimizers of ranks that hold different tensors, so that they reach one verdict.
template <Backend B>
class Peers {
 public:
  template <Communicator<B> C>
  Peers(B backend, C const& comm) : link_(backend, comm), ledger_(link_) {}
  Peers(Peers const&) = delete;
  Peers& operator=(Peers const&) = delete;
  ~Peers() { link_.abandon(); }

  [[nodiscard]] Link<B>& link() { return link_; }

  [[nodiscard]] ProbeFault* probe_fault() const { return &ledger_.own()->probe; }

  /// Builds this rank's step, refusing on all ranks what is bad on any or differs between them.
  template <std::invocable Build, std::invocable Signature>
  auto build(Build build_step, Signature lines) {
    using Built = decltype(build_step());
    std::unique_ptr<Built> step;
    succeed_together(link_, [&] { step = std::make_unique<Built>(build_step()); });
    require_agreement(link_, lines());
    return std::move(*step);
  }

  void count_once(TensorList const& tensors, std::span<Segment> segments) const {
    for (Segment& segment : segments) {
      Tensor const& tensor = tensors.all()[static_cast<std::size_t>(segment.tensor)];
      int const counter = tensor.options.counted_on;
      if (counter < 0 || counter >= link_.world()) {
        refuse("'", tensor.name, "' is counted on rank ", counter, " in a world of ",
               link_.world());
      }
      segment.in_norm = !tensor.options.replicated || counter == link_.rank();
    }
  }

  template <Element T, PolicySet P>
  void decide(Step<B, T, P> const& step, Number loss) const {
    step.measure(&ledger_.own()->grads);
    if (loss.given) ledger_.add_loss(&ledger_.own()->loss, loss, 1, 0, link_.rank());
    link_.main().copy(&ledger_.own()->last_update, &step.control()->progress.tally, sizeof(Tally));
    step.decide(SharedFacts{ledger_.exchange(), nullptr, 0});
  }

 private:
  Link<B> link_;
  Ledger<B> ledger_;
};

}  // namespace keel::detail
