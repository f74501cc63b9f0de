#include <deque>
#include <functional>
#include <string>

#include "cpu/same_bytes.hpp"
#include "support/cast_subject.hpp"
#include "support/compare.hpp"

namespace {

/// Moves the bytes of groups of 128 elements, and prefetches as far ahead as keel does.
struct Move {
  char* to;
  char const* from;
  std::int64_t begin;
  std::int64_t end;
  bench::Traffic traffic;

  template <keel::detail::InstructionSet A>
  KEEL_INLINE void operator()(A /*set*/) const {
    constexpr int bytes = A::width >= 4 ? 4 * A::width : 16;
    using R = typename bench::Register<bytes>::type;
    Move const m = *this;
    R value{};
    for (std::int64_t group = m.begin; group < m.end; ++group) {
      char const* const in = m.from + group * 64 * m.traffic.read_halves;
      char* const out = m.to + group * 64 * m.traffic.written_halves;
      for (int at = 0; at < 64 * m.traffic.read_halves; at += bytes) {
        keel::detail::prefetch(in + at, keel::detail::read_ahead_bytes);
        value = *reinterpret_cast<R const volatile*>(in + at);
      }
      for (int at = 0; at < 64 * m.traffic.written_halves; at += bytes)
        *reinterpret_cast<R volatile*>(out + at) = value;
    }
  }
};

void move_bytes(int threads, void* to, void const* from, std::int64_t count,
                bench::Traffic traffic) {
  keel::detail::on_threads(threads, [&](int part, int parts) {
    keel::detail::dispatch(
        keel::select_isa(),
        Move{static_cast<char*>(to), static_cast<char const*>(from), count / 128 * part / parts,
             count / 128 * (part + 1) / parts, traffic});
  });
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  keel::MatrixShape const shape{bench::parameter_count(std::int64_t{64} << 20) / 4096, 4096};
  benchmark::AddCustomContext(
      "keel", std::to_string(shape.rows) + " x 4096 bf16, " + name_of(keel::select_isa()));
  std::deque<bench::CastSubject<keel::Cpu>> subjects;
  for (int const threads : {1, 2}) {
    auto const& subject = subjects.emplace_back(keel::Cpu{.threads = threads}, shape);
    for (bench::CastCase const& cast : subject.cases()) {
      bench::Pair const pair =
          bench::beside_same_bytes(subject, cast, std::bind_front(move_bytes, threads));
      bench::add(
          cast.name + "/threads:" + std::to_string(threads),
          [pair](benchmark::State& state) { bench::measure(state, bench::wall_seconds, pair); });
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
