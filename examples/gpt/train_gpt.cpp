#include <algorithm>
#include <iostream>

#include <keel/comm/launcher.hpp>

#include "../common/input.hpp"
#include "files.hpp"
#include "saving.hpp"
#include "settings.hpp"

namespace {

constexpr char const* summary = "Trains a GPT-2: [mpirun -n RANKS] train_gpt --text FILE";
constexpr examples::Flag own_flags[] = {
    {"--text", "FILE", "any file, read as bytes"},
    {"--tokens", "FILE", "or token ids, as decimal numbers"},
    {"--steps", "N", "in all, those before a resume included (200)"},
    {"--optimizer", "adamw|muon", "muon is for the blocks' matrices, at AdamW's rate and decay"},
    {"--lr", "X", "the peak rate (0.0015, or 0.00005 with --weights)"},
    {"--schedule", "cosine|constant", "cosine warms up for a tenth of the steps"},
    {"--sequence", "N", "tokens a sample (64, or --positions if that is less)"},
    {"--global-batch", "B", "samples an update, on all ranks together (16)"},
    {"--micro-batch", "b", "samples a pass (2)"},
    {"--in-order", "", "do not shuffle the samples"},
    {"--precision", "fp16|bf16|fp32|fp8|mxfp8",
     "(fp16) fp8 is bf16 with the blocks' linear layers in fp8; mxfp8 casts their operands to "
     "MXFP8, but widens them again for the products"},
    {"--state", "fp32|remainder|stochastic|int8",
     "the optimizer's storage; the last three need bf16, but int8 also serves fp8 and mxfp8"},
    {"--random-bits", "hash|quadratic", "stochastic rounding's generator; quadratic is faster"},
    {"--scale", "headroom|dynamic", "how the loss is scaled, by default in fp16 only"},
    {"--initial-scale", "X", "(4096)"},
    {"--recover", "", "retry overflows, skip spikes, and roll back a divergence"},
    {"--local-steps", "H", "ranks train alone on their shares, and meet every H steps"},
    {"--outer", "average|diloco|bmuf", "what they do with their weights when they meet"},
    {"--config", "FILE", "a DeepSpeed config, which flags override"},
    {"--log", "FILE", "one JSON object a step; --resume continues it"},
    {"--save", "DIR", "save at the end, also when SIGUSR1 or SIGTERM to any rank ends the run"},
    {"--save-every", "N", "and every N steps"},
    {"--keep", "N", "keep the last N checkpoints (3)"},
    {"--resume", "DIR", "go on from the last good checkpoint, if there is one"},
    {"--restart-data", "", "with --resume, take the data from its start, as other data needs"},
    {"--stop-after", "K", "end after step K, leaving the schedule as it is"}};

gpt::Tokens read_tokens(std::optional<std::string> const& text,
                        std::optional<std::string> const& ids, int vocabulary, int sequence) {
  gpt::Tokens tokens;
  auto const needed = static_cast<std::size_t>(sequence) + 1;
  if (text && !ids) {
    auto const bytes = examples::read_text(*text, needed);
    gpt::check_token("'" + *text + "'", std::ranges::max(bytes), vocabulary);
    return {bytes.begin(), bytes.end()};
  }
  if (text || !ids) throw std::runtime_error("give one of --text and --tokens; see --help");
  for (auto const& line : gpt::read_token_lines(*ids, vocabulary))
    tokens.insert(tokens.end(), line.begin(), line.end());
  if (tokens.size() < needed) {
    throw std::runtime_error("'" + *ids + "' has " + std::to_string(tokens.size()) +
                             " tokens, but training needs at least " + std::to_string(needed));
  }
  return tokens;
}

gpt::TrainOptions read_options(examples::Flags const& flags) {
  gpt::TrainOptions options;
  options.model = gpt::model_options(flags);
  gpt::Config const& config = options.model.config;
  options.sequence =
      flags.integer("--sequence", std::min(64, config.positions), 1, config.positions);
  options.log = flags.text("--log");
  read_policies(flags, options);
  bool const shuffle = !flags.has("--in-order");
  options.save = flags.text("--save");
  options.resume = flags.text("--resume");
  options.restart_data = flags.has("--restart-data");
  if (options.restart_data && !options.resume)
    throw std::runtime_error("--restart-data needs --resume");
  if (!options.save && (flags.has("--save-every") || flags.has("--keep")))
    throw std::runtime_error("--save-every and --keep need --save");
  options.save_every = flags.integer("--save-every", 0, 0);
  if (options.local_steps && options.save_every % options.local_steps->every != 0) {
    throw std::runtime_error("--save-every is " + std::to_string(options.save_every) +
                             ", but a save needs a meeting: give a multiple of --local-steps");
  }
  options.keep = flags.integer("--keep", 3, 1);
  options.stop_after =
      flags.has("--stop-after") ? flags.integer("--stop-after", 0, 0) : options.steps;
  auto const text = flags.text("--text");
  auto const ids = flags.text("--tokens");
  if (text && options.model.weights && config.vocabulary > 256) {
    throw std::runtime_error("--text gives bytes, but '" + *options.model.weights + "' has " +
                             std::to_string(config.vocabulary) +
                             " tokens; run its tokenizer and give the ids with --tokens");
  }
  gpt::check_output("--log", options.log, {text, ids, options.model.weights});
  options.tokens = read_tokens(text, ids, config.vocabulary, options.sequence);
  options.batch.data = {.size = (std::ssize(options.tokens) - 1) / options.sequence,
                        .shuffle = shuffle,
                        .seed = static_cast<std::uint64_t>(options.model.seed)};
  return options;
}

}  // namespace

int main(int argc, char** argv) try {
  examples::Flags const flags(argc, argv, summary,
                              {own_flags, examples::sharding_flags, gpt::model_flags});
  if (flags.help) {
    if (keel::detect_launch().rank == 0) std::cout << *flags.help;
    return 0;
  }
  if (flags.has("--save")) gpt::catch_stop_signals();
  gpt::TrainOptions options = read_options(flags);
  gpt::prepare_to_save(options);
  return options.model.cuda ? gpt::train_on_cuda(options) : gpt::train_on_cpu(options);
} catch (std::exception const& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
