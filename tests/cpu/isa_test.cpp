#include <cfenv>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <string>

#include <keel/keel.hpp>
#include <keel/layers.hpp>

#include "support/catch.hpp"

namespace test {

/// Sets KEEL_ISA for a scope.
class ForcedIsa {
 public:
  explicit ForcedIsa(char const* value) {
    if (char const* const old = std::getenv("KEEL_ISA")) old_ = old;
    setenv("KEEL_ISA", value, 1);
  }
  ~ForcedIsa() { old_ ? setenv("KEEL_ISA", old_->c_str(), 1) : unsetenv("KEEL_ISA"); }

 private:
  std::optional<std::string> old_;
};

TEST_CASE("KEEL_ISA forces a path or says why it cannot") {
  using keel::Isa;
  for (Isa const isa : {Isa::scalar, Isa::avx2, Isa::avx512, Isa::neon}) {
    ForcedIsa const forced(name_of(isa));
    if (keel::is_supported(isa)) {
      CHECK(keel::select_isa() == isa);
    } else {
      check_refused([] { return keel::select_isa(); }, {"KEEL_ISA", name_of(isa)});
      check_refused([&] { return keel::select_isa(isa); }, {"Cpu.isa", name_of(isa)});
    }
  }
  ForcedIsa const forced("sse9");
  float const value = 1;
  check_refused([&] { return keel::grad_stats(keel::Cpu{}, &value, 1); }, {"KEEL_ISA", "sse9"});
}

TEST_CASE("worker threads round as their caller does") {
  std::vector<float> const small(200000, 1e-9F);
  std::vector<float> sum(small.size(), 1);
  keel::accumulate(keel::Cpu{.threads = 2}, sum.data(), small.data(), std::ssize(sum));
  std::fesetround(FE_UPWARD);
  keel::accumulate(keel::Cpu{.threads = 2}, sum.data(), small.data(), std::ssize(sum));
  std::fesetround(FE_TONEAREST);
  CHECK(sum.front() > 1);
  CHECK(sum.back() == sum.front());
}

TEST_CASE("worker threads of a layer kernel round as their caller does") {
  std::vector<float> x(200000);
  std::iota(x.begin(), x.end(), 1.0F);
  std::vector<float> const weight(500, 0.7F);
  auto const normalised = [&](int threads) {
    std::vector<float> y(x.size());
    keel::rms_norm(keel::Cpu{.threads = threads}, y.data(), x.data(), weight.data(), {400, 500},
                   1e-5);
    return y;
  };
  auto const nearest = normalised(2);  // Also starts the worker, which would inherit a later mode.
  std::fesetround(FE_UPWARD);
  auto const alone = normalised(1);
  auto const shared = normalised(2);
  std::fesetround(FE_TONEAREST);
  CHECK((alone != nearest));
  CHECK((shared == alone));
}

TEST_CASE("the widest instruction set is the default") {
  ForcedIsa const forced("");
#if defined(__aarch64__)
  CHECK(keel::select_isa() == keel::Isa::neon);
#elif defined(__x86_64__)
  CHECK((keel::select_isa() == keel::Isa::avx512) == (__builtin_cpu_supports("avx512f") != 0));
  CHECK((keel::select_isa() == keel::Isa::scalar) == (__builtin_cpu_supports("avx2") == 0));
#else
  CHECK(keel::select_isa() == keel::Isa::scalar);
#endif
}

}  // namespace test
