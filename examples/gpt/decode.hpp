#pragma once

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "forward.hpp"

namespace gpt {

/// Prompts as one batch, each padded on the left to the longest.
struct PaddedBatch {
  int length = 0;
  Tokens tokens;
  Tokens padding;

  explicit PaddedBatch(std::vector<Tokens> const& prompts) {
    for (Tokens const& prompt : prompts) length = std::max(length, static_cast<int>(prompt.size()));
    for (Tokens const& prompt : prompts) {
      padding.push_back(length - static_cast<int>(prompt.size()));
      tokens.resize(tokens.size() + static_cast<std::size_t>(padding.back()));
      tokens.insert(tokens.end(), prompt.begin(), prompt.end());
    }
  }
};

/// Prints each prompt's greedy continuation. After the first pass only the newest token runs, on
/// the cache.
template <keel::Element T, Machine M>
void decode(M& machine, GenerateOptions const& options) {
  Config const& config = options.model.config;
  PaddedBatch const batch(options.prompts);
  auto const samples = static_cast<int>(options.prompts.size());
  int const room = batch.length + options.new_tokens - 1;
  if (room > config.positions) {
    throw std::runtime_error("the longest prompt and the new tokens need " + std::to_string(room) +
                             " positions, but the model has " + std::to_string(config.positions));
  }
  Weights<T> weights(options.model, true);
  PlainEngine<decltype(machine.backend()), T> engine{machine.backend(), weights.params,
                                                     no_recovery};
  engine.initialize([&](keel::TensorInit const& tensor) { weights.fill(tensor); });
  Forward<T, M> forward(machine, config, weights, samples, room, false);
  auto* const logits = zeros<float>(machine, {samples, config.vocabulary});
  keel::Mask const mask =
      keel::Mask::causal() &
      keel::Mask::left_padding({machine.hold(batch.padding), batch.padding.size()});
  std::ofstream dump;
  if (options.logits) dump.open(*options.logits, std::ios::binary);

  Tokens fresh = batch.tokens;
  std::vector<std::string> lines(options.prompts.size());
  engine.evaluate(options.new_tokens, [&](std::int64_t step, keel::Pass const& pass) {
    int const queries = step == 0 ? batch.length : 1;
    forward(pass, fresh, {samples, config.heads, queries, batch.length + step}, mask);
    machine.multiply(
        Product{1, config.vocabulary, config.width, false, true, samples, queries * config.width},
        forward.normed + (queries - 1) * config.width, pass.weights(weights.tokens), logits);
    std::vector<float> const scores = machine.read(logits, samples * config.vocabulary);
    if (!std::ranges::all_of(scores, [](float score) { return keel::math::is_finite(score); })) {
      throw std::runtime_error("the logits are not finite in " + options.model.precision);
    }
    dump.write(reinterpret_cast<char const*>(scores.data()), 4 * std::ssize(scores));
    fresh.clear();
    for (auto row = scores.begin(); std::string & line : lines) {
      fresh.push_back(
          static_cast<std::int32_t>(std::max_element(row, row + config.vocabulary) - row));
      line += (step > 0 ? " " : "") + std::to_string(fresh.back());
      row += config.vocabulary;
    }
    return keel::BatchLoss{0.0, 0};
  });
  if (options.logits && !dump.flush())
    throw std::runtime_error("cannot write '" + *options.logits + "'");
  for (std::string const& line : lines) std::cout << line << '\n';
}

}  // namespace gpt
