#include <sstream>

#include "support/casts.hpp"

namespace test {

TEST_CASE("the format audit tells which scalings a tensor's range needs") {
  using enum keel::CastFormat;
  MatrixShape const shape{8, 256};
  auto const audit = [&](auto size_at, double margin = 1) {
    auto values = random_values<bfloat16>(2048, 1);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] *= size_at(i);
    return keel::audit_formats(backend(), "mlp.out", Array(values).data(), shape, margin);
  };
  auto const fitting = [](keel::FormatAudit const& found) {
    std::vector<keel::CastFormat> formats;
    for (keel::FormatFit const& fit : found.formats)
      if (fit.fits) formats.push_back(fit.format);
    return formats;
  };
  auto const even = [](std::size_t) { return 1e-20F; };
  auto const every = [](std::size_t run, float small) {
    return [=](std::size_t i) { return i / run % 2 == 0 ? 1 : small; };
  };

  keel::FormatAudit const plain = audit(even);
  CHECK(fitting(plain).size() == 6);
  // Uniform values err by a quarter of a step, and a step is 1/8 to 1/16 of the value.
  CHECK((plain[tensor_e4m3].mean_error > 1.0 / 64 && plain[tensor_e4m3].mean_error < 1.0 / 32));
  check_near(plain[tensor_e5m2].norm_error, 2 * plain[tensor_e4m3].norm_error, 0.1);
  CHECK(to_string(plain) ==
        "'mlp.out' fits e4m3 by tensor, e5m2 by tensor, e4m3 by row, e4m3 by 128, MXFP8, NVFP4");

  keel::FormatAudit const by_rows = audit(every(256, 1e-7F));
  CHECK(fitting(by_rows) == std::vector{tensor_e5m2, row_e4m3, block_e4m3, mxfp8});
  CHECK(by_rows[tensor_e4m3].flushed == 0.5);
  CHECK(by_rows[tensor_e4m3].norm_error < 1.0 / 16);
  std::ostringstream out;
  out << by_rows;
  check_mentions(out.str(),
                 {"fits e5m2 by tensor, e4m3 by row", "e4m3 by tensor flushes 50% of it"});
  CHECK(fitting(audit(every(128, 1e-12F))) == std::vector{block_e4m3, mxfp8});
  CHECK(fitting(audit(every(32, 1e-12F))) == std::vector{mxfp8});
  check_mentions(to_string(audit(every(1, 1e-12F))), {"fits no format"});

  CHECK(fitting(audit(even, 4)).empty());
  CHECK(fitting(audit([](std::size_t) { return 0.0F; })).size() == 6);
  keel::FormatAudit const broken = audit([](std::size_t i) { return i == 9 ? infinity() : 1; });
  CHECK(fitting(broken).empty());
  CHECK(to_string(broken) == "'mlp.out' holds 1 non-finite value(s)");

  bfloat16 const* const none = nullptr;
  CHECK(fitting(keel::audit_formats(backend(), "empty", none, {0, 4})).size() == 6);
  check_refused([&] { return keel::audit_formats(backend(), "w", none, shape); }, {"'w'", "null"});
  check_refused([&] { return audit(even, 0.5); }, {"margin", "0.5"});
}

}  // namespace test
