#include <deque>
#include <string>

#include "cpu/same_bytes.hpp"
#include "support/layer_subject.hpp"

namespace {

using keel::bfloat16;

struct Move {
  bfloat16* to;
  bfloat16 const* a;
  bfloat16 const* b;
  std::int64_t begin;
  std::int64_t end;

  template <keel::detail::InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    constexpr int bytes = A::width >= 4 ? 4 * A::width : 16;
    using R = typename bench::Register<bytes>::type;
    Move const m = *this;
    for (std::int64_t i = m.begin; i < m.end; i += bytes / 2) {
      R value = *reinterpret_cast<R const volatile*>(m.a + i);
      if (m.b != nullptr) value = *reinterpret_cast<R const volatile*>(m.b + i);
      *reinterpret_cast<R volatile*>(m.to + i) = value;
    }
  }
};

void move_bytes(int threads, bfloat16* to, bfloat16 const* a, bfloat16 const* b,
                std::int64_t count) {
  keel::Isa const isa = keel::select_isa();
  std::int64_t const blocks = count / bench::block;
#if defined(_OPENMP)
#pragma omp parallel for num_threads(threads)
#endif
  for (int share = 0; share < threads; ++share) {
    keel::detail::dispatch(isa, Move{to, a, b, blocks * share / threads * bench::block,
                                     blocks * (share + 1) / threads * bench::block});
  }
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  std::int64_t const count = bench::parameter_count(std::int64_t{64} << 20);
  benchmark::AddCustomContext(
      "keel", std::to_string(count) + " bf16 elements, " + name_of(keel::select_isa()));
  std::deque<bench::LayerSubject<keel::Cpu>> subjects;
  for (int const threads : {1, 2}) {
    subjects.emplace_back(keel::Cpu{.threads = threads}, count)
        .compare_all("/threads:" + std::to_string(threads), bench::wall_seconds,
                     std::bind_front(move_bytes, threads));
  }
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
