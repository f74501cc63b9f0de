#include <algorithm>
#include <iostream>

#include <keel/comm/launcher.hpp>

#include "files.hpp"

namespace {

constexpr char const* help = R"(Trains a GPT-2: [mpirun -n RANKS] train_gpt --text FILE
  --text FILE                 any file, read as bytes
  --tokens FILE               or token ids, as decimal numbers
  --steps N                   (200)
  --lr X                      the peak rate (0.0015, or 0.00005 with --weights)
  --schedule cosine|constant  cosine warms up for a tenth of the steps
  --sequence N                tokens a sample (64, or --positions if that is less)
  --global-batch B            samples an update, on all ranks together (16)
  --micro-batch b             samples a pass (2)
  --in-order                  do not shuffle the samples
  --zero 0|1|2|3              ZeRO stage (0)
  --reduction ordered|plain   with ordered, the last line depends on neither ranks nor stage
  --offload                   keep optimizer state on the host (CUDA)
  --log FILE                  one JSON object a step
)";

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

gpt::TrainOptions read_options(examples::Flags& flags) {
  gpt::TrainOptions options;
  options.model = gpt::model_options(flags);
  gpt::Config const& config = options.model.config;
  options.sequence =
      flags.integer("--sequence", std::min(64, config.positions), 1, config.positions);
  options.steps = flags.integer("--steps", 200, 0);
  options.lr = flags.real("--lr", options.model.weights ? 5e-5 : 1.5e-3);
  options.cosine = flags.choice("--schedule", {"cosine", "constant"}) == "cosine";
  options.shuffle = !flags.present("--in-order");
  options.global_batch = flags.integer("--global-batch", 16, 1);
  options.micro_batch = std::min(flags.integer("--micro-batch", 2, 1), options.global_batch);
  options.sharding = examples::sharding_options(flags);
  options.log = flags.text("--log");
  auto const text = flags.text("--text");
  auto const ids = flags.text("--tokens");
  flags.finish();
  if (text && options.model.weights && config.vocabulary > 256) {
    throw std::runtime_error("--text gives bytes, but '" + *options.model.weights + "' has " +
                             std::to_string(config.vocabulary) +
                             " tokens; run its tokenizer and give the ids with --tokens");
  }
  gpt::check_output("--log", options.log, {text, ids, options.model.weights});
  options.tokens = read_tokens(text, ids, config.vocabulary, options.sequence);
  return options;
}

}  // namespace

int main(int argc, char** argv) try {
  examples::Flags flags(argc, argv);
  if (flags.present("--help")) {
    if (keel::detect_launch().rank == 0) std::cout << help << gpt::model_help;
    return 0;
  }
  gpt::TrainOptions const options = read_options(flags);
  return options.model.cuda ? gpt::train_on_cuda(options) : gpt::train_on_cpu(options);
} catch (std::exception const& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
