// Padding changes the answer: the attention of each prompt's last token, alone and left-padded.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <random>
#include <span>
#include <vector>

#include <keel/layers.hpp>

#include "verdict.hpp"

namespace {

using Scores = std::vector<keel::half>;

constexpr int keys = 1588;
constexpr std::array<std::int32_t, 4> pads{keys - 1452, keys - 1588, keys - 1055, keys - 650};

Scores prompt(int pad) {
  std::mt19937 generator(static_cast<unsigned>(pad));
  Scores scores(static_cast<std::size_t>(keys - pad));
  for (keel::half& score : scores) score = static_cast<float>(generator() % 1000) / 200;
  return scores;
}

/// The prompts as one batch, with `filler` where the padding is.
Scores padded(float filler) {
  Scores batch;
  for (int const pad : pads) {
    batch.insert(batch.end(), static_cast<std::size_t>(pad), filler);
    std::ranges::copy(prompt(pad), std::back_inserter(batch));
  }
  return batch;
}

Scores softmax(Scores scores, std::int64_t rows, keel::Mask const& mask) {
  keel::masked_softmax(keel::Cpu{}, scores.data(), scores.data(),
                       {rows, 1, 1, std::ssize(scores) / rows}, mask, 1);
  return scores;
}

/// Prints how far each row is from its prompt's alone, and returns whether all are the same.
bool matches_alone(char const* what, Scores const& weights) {
  std::cout << what << ": attention misplaced";
  bool same = true;
  for (auto row = weights.begin(); int const pad : pads) {
    Scores alone = softmax(prompt(pad), 1, keel::Mask::none());
    alone.insert(alone.begin(), static_cast<std::size_t>(pad), 0.0F);
    float moved = 0;
    for (float const weight : alone) moved += std::abs(*row++ - weight) / 2;
    std::cout << "  " << 100 * moved << "% (" << pad << " pads)";
    same = same && moved == 0;
  }
  std::cout << '\n';
  return same;
}

bool padding_leaks() {
  bool leaks =
      !matches_alone("A mask dropped on the way", softmax(padded(3), 4, keel::Mask::none()));
  for (float const filler : {60000.0F, std::nanf("")}) {
    Scores scores = padded(filler);
    for (std::size_t i = 0; i < scores.size(); ++i)
      if (static_cast<int>(i % keys) < pads.at(i / keys)) scores[i] -= 10000.0F;
    leaks &= !matches_alone(std::isnan(filler) ? "-10000 added to NaN" : "-10000 added to 60000",
                            softmax(scores, 4, keel::Mask::none()));
  }
  return leaks;
}

bool padding_is_excluded() {
  keel::Mask const mask = keel::Mask::causal() & keel::Mask::left_padding(pads);
  bool const same = matches_alone("Pads of 60000", softmax(padded(60000), 4, mask)) &&
                    matches_alone("Pads of NaN", softmax(padded(std::nanf("")), 4, mask));
  try {
    softmax(padded(0), 4, keel::Mask::left_padding(std::span(pads).first(3)));
  } catch (std::invalid_argument const& error) {
    std::cout << "A mask of the wrong shape: " << error.what() << '\n';
    return same;
  }
  return false;
}

}  // namespace

int main() { return cases::judge(padding_leaks, padding_is_excluded); }
