#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "../common/flags.hpp"
#include "options.hpp"

namespace gpt {

inline constexpr examples::Flag model_flags[] = {
    {"--weights", "FILE", "a Hugging Face GPT-2's model.safetensors, which sets the model's size"},
    {"--layers", "N", "of a new model (2)"},
    {"--width", "N", "of a new model (64)"},
    {"--heads", "N", "(4, or width / 64 with --weights)"},
    {"--vocabulary", "N", "of a new model (256)"},
    {"--positions", "N", "of a new model (64)"},
    {"--device", "cpu|cuda", "(cpu)"},
    {"--seed", "S", "(1)"}};

/// Also reads --precision, whose choices are each program's own.
ModelOptions model_options(examples::Flags const& flags);

/// The lines of a file of token ids: decimal numbers, between spaces, commas or brackets. A list in
/// brackets is one line, however it is laid out.
std::vector<Tokens> read_token_lines(std::string const& path, int vocabulary);

/// Refuses an output file that is one of the inputs.
void check_output(std::string const& flag, std::optional<std::string> const& output,
                  std::initializer_list<std::optional<std::string>> inputs);

/// Refuses an id that the model has no row for.
void check_token(std::string const& place, std::int64_t id, int vocabulary);

/// Reads a tensor of a GPT-2 file into the start of `values`; an embedding table may have more
/// rows.
void read_weights(std::string const& path, std::string_view name,
                  std::vector<std::int64_t> const& shape, std::span<float> values);

}  // namespace gpt
