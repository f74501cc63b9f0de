#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <keel/core/parameters.hpp>
#include <keel/policy/any.hpp>
#include <keel/policy/local_steps.hpp>
#include <keel/policy/muon.hpp>

// What the programs hand to a back end, each of which is compiled apart.
namespace gpt {

using Tokens = std::vector<std::int32_t>;

struct Config {
  int vocabulary = 256;
  int positions = 64;
  int width = 64;
  int layers = 2;
  int heads = 4;

  /// Rows of the embedding table: a multiple of 64 suits matrix products.
  [[nodiscard]] int padded_vocabulary() const { return (vocabulary + 63) / 64 * 64; }
};

struct ModelOptions {
  Config config;
  std::optional<std::string> weights;
  std::string precision;
  bool cuda = false;
  int seed = 1;

  [[nodiscard]] keel::Fp8Copy fp8_copy() const {
    if (precision == "fp8") return keel::Fp8Copy::per_tensor;
    return precision == "mxfp8" ? keel::Fp8Copy::mxfp8 : keel::Fp8Copy::none;
  }
};

struct TrainOptions {
  ModelOptions model;
  Tokens tokens;
  int sequence = 64;
  std::int64_t steps = 0;
  keel::AdamW rule;
  std::optional<keel::Muon> muon;  ///< In its place for the blocks' matrices.
  std::string state;
  keel::RandomBits random_bits = keel::RandomBits::hash;
  keel::AnyScale scale;
  keel::AnySchedule schedule;
  keel::AnyClip clip;
  keel::LockedGlobalBatch batch;
  keel::Sharding sharding;
  std::optional<keel::LocalSteps> local_steps;  ///< In place of `sharding`.
  bool recover = false;
  std::vector<std::string> notes;  ///< For rank 0 to print.

  std::optional<std::string> log;
  std::optional<std::string> save;
  std::optional<std::string> resume;
  bool restart_data = false;
  int save_every = 0;
  int keep = 0;
  std::int64_t stop_after = 0;
};

struct GenerateOptions {
  ModelOptions model;
  std::vector<Tokens> prompts;
  int new_tokens = 0;
  std::optional<std::string> logits;
};

// Each returns an exit status.
int train_on_cpu(TrainOptions const& options);
int train_on_cuda(TrainOptions const& options);
int generate_on_cpu(GenerateOptions const& options);
int generate_on_cuda(GenerateOptions const& options);

}  // namespace gpt
