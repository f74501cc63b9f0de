#pragma once

#include <cstdint>

#include <keel/train/run_ref.hpp>

#include "options.hpp"

namespace gpt {

/// From now on SIGTERM and SIGUSR1 only ask for a stop, which `stop_requested` tells.
void catch_stop_signals();
bool stop_requested();

/// Creates the folder of --save, so that one that cannot be written costs no training.
void prepare_to_save(TrainOptions& options);

// Both are collective, and rank 0 says what happened.

/// Loads the checkpoint that --resume finds, and returns whether there was one.
bool resume(keel::RunRef engine, int rank, TrainOptions const& options);
void save(keel::RunRef engine, int rank, TrainOptions const& options);

}  // namespace gpt
