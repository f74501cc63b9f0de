#pragma once

#include <cstddef>
#include <cstdint>

#include <keel/comm/link.hpp>
#include <keel/core/step_record.hpp>
#include <keel/policy/decide.hpp>

namespace keel::detail {

/// A back-end task that adds one loss to a record.
struct AddLoss {
  LossRecord* record;
  Number loss;
  std::int64_t tokens;
  std::int64_t samples;
  std::int64_t batch;

  KEEL_HD void once() const { record->add(loss.read(), tokens, samples, batch); }
  KEEL_HD static void each(std::int64_t /*index*/) {}
};

/// This rank's record of the step, and the one collective that turns it into everyone's.
template <Backend B>
class Ledger {
 public:
  static std::size_t bytes(int world) {
    return sizeof(Book) + static_cast<std::size_t>(world) * sizeof(StepRecord);
  }

  explicit Ledger(Link<B>& link)
      : link_(link), memory_(link.main(), bytes(link.world()), Lifetime::state) {
    link.main().zero(memory_.data(), memory_.bytes());
  }

  [[nodiscard]] StepRecord* own() const { return &book()->own; }
  [[nodiscard]] LossRecord* evaluation() const { return &book()->evaluation; }

  void add_loss(LossRecord* record, Number loss, std::int64_t tokens, std::int64_t samples,
                std::int64_t batch) const {
    link_.main().decide(AddLoss{record, loss, tokens, samples, batch}, 0);
  }

  /// Queues the exchange after all work on both queues, and starts an empty record.
  [[nodiscard]] MergedRecord const* exchange() const {
    auto const phase = link_.main().phase("keel exchange");
    auto* const all = reinterpret_cast<StepRecord*>(book() + 1);
    link_.follow();
    link_.all_gather(own(), all, sizeof(StepRecord));
    link_.join();
    link_.main().zero(own(), sizeof(StepRecord));
    link_.main().decide(MergeTask{all, link_.world(), &book()->merged}, MergeTask::parts);
    return &book()->merged;
  }

 private:
  struct Book {
    StepRecord own;
    MergedRecord merged;
    LossRecord evaluation;
  };

  [[nodiscard]] Book* book() const { return static_cast<Book*>(memory_.data()); }

  Link<B>& link_;
  Buffer<B> memory_;
};

}  // namespace keel::detail
