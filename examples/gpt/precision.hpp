#pragma once

#include <concepts>
#include <stdexcept>
#include <string>

#include <keel/core/element.hpp>

namespace gpt {

/// Calls `run` with a value of the named type. The demo builds fp16 alone, to start sooner.
template <std::invocable<keel::half> Run>
int with_precision(std::string const& name, Run run) {
  if (name == "fp16") {
    run(keel::half{});
  } else {
#if defined(GPT_FP16_ONLY)
    throw std::runtime_error("this build has only fp16, not " + name +
                             "; scripts/test builds all three");
#else
    name == "bf16" ? run(keel::bfloat16{}) : run(float{});
#endif
  }
  return 0;
}

}  // namespace gpt
