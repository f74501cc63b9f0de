#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "../common/flags.hpp"
#include "options.hpp"

namespace gpt {

inline constexpr char const* model_help =
    R"(  --weights FILE              a Hugging Face GPT-2's model.safetensors, which sets the model's size
  --layers N --width N --heads N --vocabulary N --positions N
                              the size of a new model (2, 64, 4, 256, 64); a loaded one has width / 64 heads
  --precision fp16|bf16|fp32
  --device cpu|cuda
  --seed S                    (1)
)";

/// Takes the flags above.
ModelOptions model_options(examples::Flags& flags);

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
