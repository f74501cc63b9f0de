// Code that the manual shows, and that is in no other example. It is compiled but not linked, so a
// declaration stands in for each part that a user would write.

#include <cmath>
#include <iostream>

#include <keel/comm/mpi.hpp>
#include <keel/io/checkpoint.hpp>
#include <keel/io/deepspeed.hpp>
#include <keel/io/deepspeed_dispatch.hpp>
#include <keel/io/export_weights.hpp>
#include <keel/io/load_weights.hpp>
#include <keel/io/safetensors.hpp>
#include <keel/keel.hpp>
#include <keel/layers.hpp>

namespace manual {

using keel::half;
using std::int64_t;

extern keel::Cpu const backend;
extern keel::Mpi const comm;
extern int64_t const rows, cols, total, count;

float forward_backward(float scale);
void forward(half const* weights);
float backward(half const* weights, half* grads);
void first_values(keel::TensorInit const& tensor);
int64_t valid_tokens(keel::MicroBatch const& batch);
void train_one_step(keel::RunRef engine);
void log(keel::StepReport const& report);

inline void mix_rules(keel::Parameters<half> const& params) {
  // [rules]
  keel::Optimizer opt{keel::Cpu{}, params, keel::AdamW{},
                      keel::Group{"matrices", keel::Lion{.lr = 1e-4}}};
  // [end]

  // [norms]
  opt.track_norms();
  opt.step();
  for (keel::TensorNorms const& tensor : opt.norms())
    std::cout << tensor.name << ": " << tensor.update / tensor.weight << '\n';
  // [end]
}

inline void spell_the_type(keel::Parameters<half> const& params) {
  // [type]
  using Opt = keel::Optimizer<keel::Cpu, keel::half, keel::AdamW, keel::DynamicScale>;
  Opt opt{keel::Cpu{}, params, keel::AdamW{.lr = 1e-4}};
  // [end]

  auto const list_tensors = [&] { return params; };
  // [rebind]
  opt.rebind(list_tensors());  // The same names and shapes, at today's addresses.
  // [end]
}

inline void choose_storage(keel::Parameters<keel::bfloat16> const& params) {
  // [state]
  keel::Optimizer opt{keel::Cpu{}, params, keel::AdamW{}, keel::RemainderState{}};
  // [end]
}

inline void choose_generator(keel::Parameters<keel::bfloat16> const& params) {
  // [generator]
  keel::StochasticState const state{.seed = 1, .generator = keel::RandomBits::quadratic};
  keel::Optimizer opt{keel::Cpu{}, params, keel::AdamW{}, state};
  // [end]
}

inline void decay_on_request(keel::Parameters<half> const& params, bool time_is_short) {
  // [decay]
  keel::Optimizer opt{keel::Cpu{}, params, keel::WarmupStableDecay{.warmup = 500, .decay = 2000}};
  if (time_is_short) opt.start_decay();  // Between any two steps.
  // [end]
}

inline keel::Counted<keel::CosineDecay> count_tokens() {
  // [counted]
  keel::Counted const schedule{keel::ScheduleUnit::tokens,
                               keel::CosineDecay{.warmup = 375'000'000, .total = 260'000'000'000}};
  // [end]
  return schedule;
}

// [clip]
/// Lets the norm grow by at most a factor from one applied step to the next.
struct GrowthClip {
  double growth = 2;

  struct State {
    double last;

    void fields(keel::FieldVisitor auto&& field) { field("last", last); }
  };

  [[nodiscard]] static char const* name() { return "GrowthClip"; }
  [[nodiscard]] static State start() { return {0}; }
  [[nodiscard]] KEEL_HD double clip_factor(State& state, keel::StepFacts const& facts) const {
    double const limit = growth * state.last;
    double const factor = limit > 0 && facts.grad_norm > limit ? limit / facts.grad_norm : 1;
    state.last = facts.grad_norm * factor;
    return factor;
  }
};
// [end]
static_assert(keel::ClipPolicy<GrowthClip>);

inline void probe(keel::Parameters<half> const& params, std::string_view unit, half* x, half* y,
                  half* dy) {
  // [probes]
  keel::Optimizer opt{backend, params, keel::HeadroomScale{}, keel::Probing{}};
  auto& probes = opt.probes();

  probes.record("block3.ln1.in", x, count);    // Or any contiguous range.
  probes.record({unit, "mlp.out"}, y, count);  // Two parts, joined by a dot.
  probes.record_gradient("block3.out.grad", dy, count);
  // [end]

  // [audit]
  for (keel::Misfit const& misfit : keel::audit_fp16(probes.ranges())) std::cout << misfit << '\n';
  // [end]
}

inline void recover(keel::Parameters<half> const& params) {
  // [guards]
  keel::Optimizer opt{backend, params, keel::HeadroomScale{},
                      keel::AnyOf{keel::SpikeGuard{}, keel::DivergenceGuard{}},
                      keel::Recovery{.retry = {}, .rollback = {.every = 100}}};
  // [end]

  // [retry]
  keel::StepReport report;
  do {
    report = opt.step(forward_backward(opt.loss_scale()));
  } while (report.retry());
  // [end]
}

inline void shard(std::string_view blob) {
  // [engine]
  keel::Parameters<keel::half> params;
  auto const weight = params.declare("h0.weight", {rows, cols}, {.unit = "h0"});

  keel::Engine engine{backend,
                      params,
                      comm,
                      keel::AdamW{.lr = 2e-5},
                      keel::HeadroomScale{},
                      keel::Zero3{},
                      keel::LockedGlobalBatch{.samples = 512}};
  engine.initialize(first_values);

  while (engine.attempts() < total && !engine.done()) {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      keel::Pass const pass = engine.begin(batch, valid_tokens(batch));
      forward(pass.forward("h0").weights(weight));
      float mean_loss = 0;
      {
        keel::UnitScope const unit = pass.backward("h0");
        mean_loss = backward(unit.weights(weight), unit.grad(weight));
      }
      pass.finish(mean_loss);
    }
    engine.step_async();
  }
  // [end]

  // [checkpoints]
  keel::Checkpoints const checkpoints{"runs/base", {.keep = 3}};

  keel::LoadedCheckpoint const from = checkpoints.resume(engine);
  if (from.fresh) engine.initialize(first_values);
  for (std::string const& note : from.notes) std::cerr << note << '\n';

  while (engine.attempts() < total && !engine.done()) {
    train_one_step(engine);
    if (engine.attempts() % 1000 == 0 || engine.done()) checkpoints.save(engine, blob);
  }
  // [end]

  // [weights]
  keel::LoadedWeights const loaded = keel::load_weights(engine, "gpt2", {.prefix = "transformer."});
  for (std::string const& note : loaded.notes) std::cerr << note << '\n';

  keel::export_weights(engine, "out/model.safetensors", {.dtype = keel::DType::bf16});
  // [end]
}

// [plan]
constexpr keel::LockedGlobalBatch policy{.samples = 512, .micro = 1};
constexpr int world = 96;
static_assert(keel::plan_window(policy, /*position=*/0, world, /*rank=*/0).share_samples() == 6);
// [end]

inline void from_deepspeed() {
  // [deepspeed]
  keel::DeepSpeedConfig const config = keel::read_deepspeed(
      "ds_config.json", {.world = comm.size(), .defaults = {.micro_batch = 2, .lr = 2e-5}});
  for (std::string const& line : config.warnings) std::cerr << "warning: " << line << '\n';
  for (std::string const& line : config.ignored) std::cerr << "no effect: " << line << '\n';

  keel::dispatch_deepspeed<keel::half, keel::bfloat16, keel::AdamW>(config, [&](auto choice) {
    keel::Parameters<typename decltype(choice)::element_type> params;  // Then declare the model.
    auto engine = choice.engine(keel::Cpu{}, params, comm);
  });
  // [end]
}

inline void from_pytorch(keel::Parameters<half> const& params) {
  // [pytorch]
  keel::Optimizer opt{backend,
                      params,
                      keel::AdamW{.lr = 3e-4},
                      keel::TorchScale{},
                      keel::ClipNorm{.max_norm = 1},
                      keel::Options{.zero_grads = true}};
  for (int64_t step = 0; step < total; ++step) log(opt.step(forward_backward(opt.loss_scale())));
  // [end]
}

inline void from_fairseq(keel::Parameters<half> const& params,
                         std::span<std::int32_t const> lengths) {
  // [fairseq]
  keel::Engine engine{backend,
                      params,
                      comm,
                      keel::AdamW{.lr = 5e-4, .beta2 = 0.98, .weight_decay = 1e-4},
                      keel::FairseqScale{.initial = 128, .window = 2048},
                      keel::InverseSqrtDecay{.warmup = 4000},
                      keel::TokenBudget{.tokens = 8 * int64_t{4096},
                                        .micro_tokens = 4096,
                                        .lengths = lengths,
                                        .padded = true,
                                        .data = {.size = std::ssize(lengths)}}};
  // [end]
}

inline void attend(float* scores, std::int32_t* positions, std::span<std::int32_t const> pad_counts,
                   int64_t batch, int64_t heads, int64_t new_tokens, int64_t cached,
                   double head_size) {
  // [mask]
  keel::AttentionShape const shape{batch, heads, new_tokens, cached + new_tokens};
  keel::Mask const mask = keel::Mask::causal() & keel::Mask::left_padding(pad_counts);
  keel::position_ids(backend, positions, shape, mask);
  keel::masked_softmax(backend, scores, scores, shape, mask, 1 / std::sqrt(head_size));
  // [end]
}

inline void normalise(half* y, float* dx, float* dweight, float* dbias, half const* dy,
                      float const* x, float const* weight, float const* bias,
                      keel::NormShape shape) {
  // [moments]
  std::vector<keel::NormMoments> saved(static_cast<std::size_t>(shape.rows));
  keel::layer_norm(keel::Cpu{}, y, x, weight, bias, shape, 1e-5, {.moments = saved.data()});
  keel::layer_norm_backward(keel::Cpu{}, dx, dweight, dbias, dy, x, weight, shape, 1e-5,
                            {.moments = saved.data()});
  // [end]
}

inline void read_weights(std::span<half> host_weights) {
  // [safetensors]
  keel::SafetensorsFile const file("model.safetensors");
  // It converts, and refuses another shape.
  file.read("wte.weight", host_weights.data(), {50257, 768});
  std::vector<float> const gain = file.read<float>("ln_f.weight");
  // [end]
}

}  // namespace manual
