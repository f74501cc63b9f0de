// Runs on two ranks, under mpirun.

#include <keel/io/checkpoint.hpp>

#include "interop/support.hpp"
#include "support/folder.hpp"
#include "support/mpi_world.hpp"

namespace test {

using TorchEng =
    keel::TorchEngine<keel::Cpu, at::Half, keel::Mpi, keel::AdamW, keel::AnyScale, keel::AnyClip>;

/// Five micro-batches an update, so one rank idles in the last round.
inline constexpr keel::LockedGlobalBatch five_samples{.samples = 5};

/// Samples differ in length, and only one in seven reaches the extra layer.
inline std::int64_t rows_of(std::int64_t sample) { return 1 + sample % 4; }
inline at::Tensor sample_loss(TorchNet& net, std::int64_t sample) {
  return net.loss(sample, sample % 7 == 6, rows_of(sample));
}

inline void train_engine(TorchNet& net, TorchEng& engine, std::int64_t until) {
  while (engine.attempts() < until) {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      if (batch.first % 3 == 0) net.zero_grad();  // Not needed, but users will.
      engine.backward(batch, rows_of(batch.sample(0)), sample_loss(net, batch.sample(0)));
    }
    engine.step();
  }
}

template <keel::ShardingStrategy Strategy>
at::Tensor trained(keel::Mpi const& mpi, at::ScalarType type, Strategy strategy) {
  // Only rank 0's weights may count.
  auto const net = TorchNet::make(type, 1 + static_cast<std::uint64_t>(mpi.rank()));
  net->first->weight.set_data(net->first->weight.detach().t().contiguous().t());
  sample_loss(*net, 6).backward();  // A trial pass, which must leave no trace.
  TorchEng engine{keel::Cpu{},
                  HalfParameters{net->named_parameters()},
                  mpi,
                  strategy,
                  five_samples,
                  keel::AdamW{.lr = 1e-2, .weight_decay = 0.5},
                  keel::DynamicScale{.initial = 256},
                  keel::ClipNorm{.max_norm = 2}};
  train_engine(*net, engine, 12);
  CHECK(engine.updates() == 12);
  return net->flat();
}

TEST_CASE("two ranks follow torch's AdamW on the whole batch", "[ranks]") {
  keel::Mpi const mpi = world();
  REQUIRE(mpi.size() == 2);
  auto const net = TorchNet::make();
  torch::optim::AdamW reference(net->parameters(),
                                torch::optim::AdamWOptions(1e-2).weight_decay(0.5));
  for (std::int64_t first = 0; first < 60; first += 5) {
    reference.zero_grad();
    at::Tensor sum = torch::zeros({});
    std::int64_t rows = 0;
    for (std::int64_t sample = first; sample < first + 5; ++sample) {
      sum = sum + sample_loss(*net, sample) * rows_of(sample);
      rows += rows_of(sample);
    }
    (sum / rows).backward();
    torch::nn::utils::clip_grad_norm_(net->parameters(), 2);
    reference.step();
  }
  CHECK(distance(trained(mpi, at::kFloat, keel::Replicated{}), net->flat()) < 1e-5);
  CHECK(distance(trained(mpi, at::kFloat, keel::Zero1{}), net->flat()) < 1e-5);
}

TEST_CASE("an fp16 module trains to the same bits on two ranks as on one", "[ranks]") {
  keel::Mpi const mpi = world();
  at::Tensor const alone = trained(keel::Mpi(MPI_COMM_SELF), at::kHalf, keel::Replicated{});
  CHECK(distance(alone, TorchNet::make(at::kHalf)->flat()) > 0.05);
  CHECK(trained(mpi, at::kHalf, keel::Replicated{.reduction = keel::Reduction::ordered})
            .equal(alone));
  CHECK(trained(mpi, at::kHalf, keel::Zero1{.reduction = keel::Reduction::ordered}).equal(alone));
}

TEST_CASE("two ranks' checkpoint goes on alone, and a stray write is refused", "[ranks]") {
  keel::Mpi const mpi = world();
  Folder const own;
  std::string path = own.path();
  MPI_Bcast(path.data(), static_cast<int>(path.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  keel::Checkpoints const checkpoints(path);
  auto const start = [](TorchNet const& net, keel::Mpi const& ranks) {
    return TorchEng{keel::Cpu{}, HalfParameters{net.named_parameters()}, ranks, five_samples,
                    keel::Zero1{.reduction = keel::Reduction::ordered}};
  };
  auto const net = TorchNet::make(at::kHalf);
  TorchEng engine = start(*net, mpi);
  train_engine(*net, engine, 3);
  checkpoints.save(engine);
  train_engine(*net, engine, 6);

  auto const other = TorchNet::make(at::kHalf, 5);
  TorchEng alone = start(*other, keel::Mpi(MPI_COMM_SELF));
  CHECK(checkpoints.resume(alone).step == 3);
  train_engine(*other, alone, 6);
  CHECK(other->flat().equal(net->flat()));

  net->out->bias.detach().fill_(mpi.rank() + 7);
  check_refused([&] { train_engine(*net, engine, 7); }, {"'out.bias'", "refresh_masters"});
  engine.refresh_masters();
  train_engine(*net, engine, 7);
  check_near(net->out->bias.item<float>(), 7, 1e-2);

  // A refresh that is refused, in the middle of an update, must not hide the write.
  keel::MicroBatch const batch = engine.micro_batches().front();
  engine.backward(batch, 1, sample_loss(*net, 0));
  net->out->bias.detach().fill_(3);
  check_refused([&] { engine.refresh_masters(); }, {"middle of an update"});
  check_refused([&] { return engine.step(); }, {"'out.bias'"});
}

TEST_CASE("an exception in one rank's backward pass costs one update", "[ranks]") {
  keel::Mpi const mpi = world();
  auto const digest = [&](bool throws) {
    auto const net = TorchNet::make();
    TorchEng engine{keel::Cpu{}, HalfParameters{net->named_parameters()}, mpi, five_samples};
    if (mpi.rank() == 1 && throws) {
      // The last layer has its gradient by the time that this is reached.
      at::Tensor const hidden = torch::ones({1, 40}, at::requires_grad()) * 2;
      hidden.register_hook(
          [](at::Tensor const& /*grad*/) { throw std::runtime_error("no memory"); });
      CHECK_THROWS(engine.backward(engine.micro_batches().at(0), 0.5, net->out(hidden).sum()));
    } else if (mpi.rank() == 1) {
      engine.abandon_update();
    }
    train_engine(*net, engine, 1);
    CHECK(engine.report().cause == keel::Cause::abandoned);
    train_engine(*net, engine, 2);
    return engine.digest();
  };
  std::uint64_t const expected = digest(false);
  CHECK(digest(true) == expected);
}

}  // namespace test
