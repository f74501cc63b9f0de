#include <iostream>

#include "files.hpp"

namespace {

constexpr char const* summary =
    "Continues prompts greedily, as one left-padded batch: generate --weights FILE --tokens FILE";
constexpr examples::Flag own_flags[] = {
    {"--tokens", "FILE", "one prompt a line, as decimal token ids; the output has the same form"},
    {"--precision", "fp16|bf16|fp32", "(fp16)"},
    {"--new-tokens", "N", "(20)"},
    {"--logits", "FILE", "also write each step's logits, as fp32 {steps, prompts, vocabulary}"}};

}  // namespace

int main(int argc, char** argv) try {
  examples::Flags const flags(argc, argv, summary, {own_flags, gpt::model_flags});
  if (flags.help) {
    std::cout << *flags.help;
    return 0;
  }
  gpt::GenerateOptions options;
  options.model = gpt::model_options(flags);
  options.new_tokens = flags.integer("--new-tokens", 20, 1, 1 << 20);
  options.logits = flags.text("--logits");
  auto const path = flags.text("--tokens");
  if (!path) throw std::runtime_error("--tokens is needed; see --help");
  if (!options.model.weights) std::cerr << "warning: without --weights the model is random\n";
  gpt::check_output("--logits", options.logits, {path, options.model.weights});
  options.prompts = gpt::read_token_lines(*path, options.model.config.vocabulary);
  return options.model.cuda ? gpt::generate_on_cuda(options) : gpt::generate_on_cpu(options);
} catch (std::exception const& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
