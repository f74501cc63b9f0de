#pragma once

#include <concepts>
#include <stdexcept>
#include <string>

#include <keel/core/element.hpp>

namespace gpt {

/// Calls `run` with a value of the named type, or of bf16 for a model whose products are in fp8.
/// The demo builds fp16 alone, to start sooner.
template <std::invocable<keel::half> Run>
int with_precision(std::string const& name, Run run) {
  if (name == "fp16") {
    run(keel::half{});
  } else {
#if defined(GPT_FP16_ONLY)
    throw std::runtime_error("this build has only fp16, not " + name +
                             "; scripts/test builds them all");
#else
    name == "fp32" ? run(float{}) : run(keel::bfloat16{});
#endif
  }
  return 0;
}

}  // namespace gpt
