// The C functions that muon.py calls.

#include <bit>
#include <cstdint>
#include <string>

#include <keel/muon.hpp>
#include <keel/optimizer.hpp>

using MuonAndAdamW = keel::Optimizer<keel::Cpu, float, keel::AdamW, keel::Group<keel::Muon>>;

extern "C" {

/// A row of `table` has the addresses of a tensor's weights and gradients, its rows and columns,
/// and whether it is Muon's. Both rules have PyTorch's defaults.
MuonAndAdamW* keel_open_muon(std::int64_t threads, std::int64_t const* table,
                             std::int64_t tensors) {
  keel::Parameters<float> params;
  for (std::int64_t const* row = table; row < table + 5 * tensors; row += 5) {
    params.add(std::to_string(row - table), std::bit_cast<float*>(row[0]),
               std::bit_cast<float*>(row[1]), {row[2], row[3]},
               {.group = row[4] != 0 ? "matrices" : ""});
  }
  return new MuonAndAdamW{keel::Cpu{.threads = static_cast<int>(threads)}, params,
                          keel::Group{"matrices", keel::Muon{}}};
}

void keel_step_muon(MuonAndAdamW* opt) { opt->step(); }
void keel_close_muon(MuonAndAdamW* opt) { delete opt; }
}
