#include <string>
#include <type_traits>

#include "support/layers.hpp"

namespace test {
namespace {

struct Attention {
  Reals y;
  Reals dx;
};

template <keel::Element T>
Attention set_micro_batch(Backend path, Reals const& x, Reals const& dy, keel::AttentionShape shape,
                          Mask const& mask, double scale, std::size_t offset = 0) {
  auto const y = output<T>(std::ssize(x), offset);
  auto const dx = output<T>(std::ssize(x));
  keel::masked_softmax(path, y.data(), array_of<T>(x, offset).data(), shape, mask, scale);
  keel::masked_softmax_backward(path, dx.data(), array_of<T>(dy).data(), y.data(), shape, mask,
                                scale);
  return {reals(y), reals(dx)};
}

/// Checks every row against float64, given the positions that it keeps.
template <keel::Element T>
void check_attention(Attention const& got, Reals const& x, Reals const& dy,
                     std::vector<std::uint8_t> const& kept, std::size_t keys, double scale) {
  Reals y(x.size());
  Reals dx(x.size());
  for (std::size_t first = 0; first < x.size(); first += keys) {
    double total = 0;
    double mean = 0;
    for (std::size_t i = first; i < first + keys; ++i) {
      total += kept[i] != 0 ? std::exp(x[i] * scale) : 0;
      mean += kept[i] != 0 ? got.y[i] * dy[i] : 0;
    }
    for (std::size_t i = first; i < first + keys; ++i) {
      if (kept[i] == 0 && (got.y[i] != 0 || got.dx[i] != 0)) FAIL("position " << i << " leaks");
      y[i] = kept[i] != 0 ? std::exp(x[i] * scale) / total : 0;
      dx[i] = kept[i] != 0 ? scale * got.y[i] * (dy[i] - mean) : 0;
    }
  }
  check_close<T>(got.y, y, 0);
  check_close<T>(got.dx, dx, largest(y) * largest(dy) * scale);
}

std::vector<int> positions_of(keel::AttentionShape shape, Mask const& mask) {
  Counts const out(std::vector<int>(static_cast<std::size_t>(shape.batch * shape.queries), -1));
  keel::position_ids(backend(), out.data(), shape, mask);
  return out.get();
}

/// The dense flags of a rule `keeps(sample, the query's own key, key)`.
std::vector<std::uint8_t> dense_flags(keel::AttentionShape shape,
                                      std::function<bool(int, int, int)> const& keeps) {
  std::vector<std::uint8_t> flags;
  for (std::int64_t row = 0; row < shape.batch * shape.heads * shape.queries; ++row) {
    auto const sample = static_cast<int>(row / shape.queries / shape.heads);
    auto const own = static_cast<int>(shape.keys - shape.queries + row % shape.queries);
    for (int key = 0; key < shape.keys; ++key) flags.push_back(keeps(sample, own, key) ? 1 : 0);
  }
  return flags;
}

/// Holds a compact mask against float64 and, bit for bit, against its dense form, with NaN,
/// infinity and huge values wherever it excludes.
template <keel::Element T>
void check_compact(keel::AttentionShape shape, Mask const& mask,
                   std::vector<std::uint8_t> const& kept) {
  Reals x = noise<T>(std::ssize(kept), 1, 4);
  Reals dy = noise<T>(std::ssize(kept), 2);
  Words const flags(kept);
  auto const dense =
      set_micro_batch<T>(backend(), x, dy, shape, Mask::keep(flags.data(), shape), 0.5);
  check_attention<T>(dense, x, dy, kept, static_cast<std::size_t>(shape.keys), 0.5);
  Reals const junk{not_a_number(), infinity(), 60000};
  for (std::size_t i = 0; i < kept.size(); ++i) {
    if (kept[i] == 0) x[i] = dy[i] = junk[i % junk.size()];
  }
  for (Backend const& path : paths()) {
    INFO(describe(path));
    auto const got = set_micro_batch<T>(path, x, dy, shape, mask, 0.5);
    CHECK((got.y == dense.y && got.dx == dense.dx));
  }
}

}  // namespace

TEST_CASE("masked softmax matches PyTorch", "[reference]") {
  auto const cases = Reference::load("ops.json")["masked_softmax"].items();
  REQUIRE(cases.size() == 7);
  for (Reference const& c : cases) {
    INFO(c["name"].text());
    auto const dim = [&](std::size_t i) { return c["shape"].at(i).integer(); };
    keel::AttentionShape const shape{dim(0), dim(1), dim(2), dim(3)};
    Reals const pads = c["left_pad"].numbers();
    Counts const left({pads.begin(), pads.end()});
    std::vector<std::uint8_t> kept;
    for (char const flag : c["keep"].text()) kept.push_back(flag == '1' ? 1 : 0);
    Words const flags(kept);
    Mask const order = c["causal"].flag() ? Mask::causal() : Mask::none();
    for (Mask const& mask :
         {order & Mask::left_padding(left.span()), Mask::keep(flags.data(), shape)}) {
      Reals const dy = c["dy"].numbers();
      auto const got =
          set_micro_batch<float>(backend(), c["x"].numbers(), dy, shape, mask, c["scale"].number());
      check_close(got.y, c["float64"]["y_safe"].numbers(), 0.1);
      check_close(got.dx, c["float64"]["dx_safe"].numbers(), 0.1 * largest(dy));
    }
  }
}

TEMPLATE_TEST_CASE("masks combine at any width, whatever they hide", "", float, half) {
  unsigned seed = 0;
  for (std::int64_t const keys : row_widths()) {
    keel::AttentionShape const shape{2, 2, std::min<std::int64_t>(keys, 2), keys};
    std::int64_t const count = 4 * shape.queries * keys;
    // Flags are shared along a different dimension each time.
    keel::AttentionShape own = shape;
    (++seed % 3 == 0 ? own.batch : seed % 3 == 1 ? own.heads : own.queries) = 1;
    std::vector<std::uint8_t> pattern;
    for (double const draw : noise(own.batch * own.heads * own.queries * keys, seed)) {
      pattern.push_back(draw > -0.5 ? 200 : 0);
    }
    std::vector const left{static_cast<int>(keys / 3), 0};
    std::vector const right{0, static_cast<int>(keys / 5)};
    Reals x = noise<TestType>(count, seed + 10, 4);
    Reals dy = noise<TestType>(count, seed + 20);
    std::vector<std::uint8_t> kept;
    for (std::int64_t i = 0; i < count; ++i) {
      std::int64_t const key = i % keys;
      std::int64_t const query = i / keys % shape.queries;
      std::int64_t const head = i / keys / shape.queries % 2;
      std::int64_t const sample = i / keys / shape.queries / 2;
      std::int64_t const flag_row =
          (sample % own.batch * own.heads + head % own.heads) * own.queries + query % own.queries;
      auto const b = static_cast<std::size_t>(sample);
      bool const keep = key >= left[b] && key < keys - right[b] &&
                        key <= query + keys - shape.queries &&
                        pattern[static_cast<std::size_t>(flag_row * keys + key)] != 0;
      if (!keep) x[kept.size()] = dy[kept.size()] = i % 2 == 0 ? not_a_number() : infinity();
      kept.push_back(keep ? 1 : 0);
    }
    Counts const lefts(left);
    Counts const rights(right);
    Words const flags(pattern);
    Mask const mask = Mask::causal() & Mask::left_padding(lefts.span()) &
                      Mask::right_padding(rights.span()) & Mask::keep(flags.data(), own);
    INFO(keys << " keys");
    auto const first = set_micro_batch<TestType>(backend(), x, dy, shape, mask, 0.5);
    check_attention<TestType>(first, x, dy, kept, static_cast<std::size_t>(keys), 0.5);
    for (Backend const& path : paths()) {
      INFO(describe(path));
      auto const got = set_micro_batch<TestType>(path, x, dy, shape, mask, 0.5, 1);
      CHECK((got.y == first.y && got.dx == first.dx));
    }
  }
}

TEMPLATE_TEST_CASE("padding changes no bit of a row", "", float, half) {
  std::vector const lengths{1452, 1588, 1055, 650};
  // The widths make a GPU use a block, and then memory, for a row that alone fits in a warp.
  for (auto const& [keys, trailing] :
       std::vector<std::pair<int, int>>{{1588, 0}, {1601, 13}, {9001, 3000}}) {
    for (double const junk : {60000.0, double{not_a_number()}}) {
      Reals x(4 * static_cast<std::size_t>(keys), junk);
      Reals dy = x;
      Attention expected{Reals(x.size()), Reals(x.size())};
      std::vector<std::uint8_t> kept(x.size());
      std::vector<int> leading;
      for (int const length : lengths) {
        auto const seed = static_cast<unsigned>(length);
        Reals const scores = noise<TestType>(length, seed, 30);
        Reals const grads = noise<TestType>(length, seed + 1, 100);
        auto const alone = set_micro_batch<TestType>(backend(), scores, grads, {1, 1, 1, length},
                                                     Mask::none(), 0.125);
        std::int64_t const first = std::ssize(leading) * keys + keys - trailing - length;
        leading.push_back(keys - trailing - length);
        std::ranges::copy(scores, x.begin() + first);
        std::ranges::copy(grads, dy.begin() + first);
        std::ranges::copy(alone.y, expected.y.begin() + first);
        std::ranges::copy(alone.dx, expected.dx.begin() + first);
        std::fill_n(kept.begin() + first, length, 1);
      }
      Counts const left(leading);
      Counts const right(std::vector<int>(4, trailing));
      Words const flags(kept);
      keel::AttentionShape const shape{4, 1, 1, keys};
      for (Mask const& mask : {Mask::left_padding(left.span()) & Mask::right_padding(right.span()),
                               Mask::keep(flags.data(), shape)}) {
        auto const got = set_micro_batch<TestType>(backend(), x, dy, shape, mask, 0.125);
        INFO(keys << " keys, padded with " << junk);
        CHECK((got.y == expected.y && got.dx == expected.dx));
      }
    }
  }
}

TEST_CASE("a packed document has the bits and the positions of its own run") {
  // The second sample starts at 40, inside a document. Some documents are empty.
  Counts const offsets({0, 0, 1, 20, 20, 47, 80, 80});
  std::vector const pieces{1, 19, 20, 7, 33};
  constexpr int keys = 40;
  keel::AttentionShape const shape{2, 1, keys, keys};
  for (Mask const& inner : {Mask::none(), Mask::causal(), Mask::sliding_window(5, 2)}) {
    Reals x(std::size_t{2} * keys * keys, not_a_number());
    Reals dy = x;
    Attention expected{Reals(x.size()), Reals(x.size())};
    std::vector<int> positions;
    for (std::int64_t const length : pieces) {
      std::int64_t const first = std::ssize(positions);
      auto const place = [&](Reals const& block, Reals& packed) {
        for (std::int64_t row = 0; row < length; ++row) {
          std::copy_n(block.begin() + row * length, length,
                      packed.begin() + (first + row) * keys + first % keys);
        }
      };
      Reals const scores = noise(length * length, static_cast<unsigned>(first), 30);
      Reals const grads = noise(length * length, static_cast<unsigned>(first + 100), 100);
      auto const alone =
          set_micro_batch<float>(backend(), scores, grads, {1, 1, length, length}, inner, 0.125);
      place(scores, x);
      place(grads, dy);
      place(alone.y, expected.y);
      place(alone.dx, expected.dx);
      for (int i = 0; i < length; ++i) positions.push_back(i);
    }
    Mask const mask = inner & Mask::documents(offsets.span());
    auto const got = set_micro_batch<float>(backend(), x, dy, shape, mask, 0.125);
    CHECK((got.y == expected.y && got.dx == expected.dx));
    CHECK(positions_of(shape, mask) == positions);
  }
}

TEST_CASE("a sliding window keeps the keys near the query") {
  keel::AttentionShape const shape{1, 1, 3, 6};
  auto const seen = [&](Mask const& mask) {
    std::string marks;
    for (double const y :
         set_micro_batch<float>(backend(), Reals(18), Reals(18), shape, mask, 1).y) {
      if (marks.size() % 7 == 6) marks += ' ';
      marks += y > 0 ? 'x' : '.';
    }
    return marks;
  };
  CHECK(seen(Mask::sliding_window(1)) == "...x.. ....x. .....x");
  CHECK(seen(Mask::sliding_window(3)) == ".xxx.. ..xxx. ...xxx");
  CHECK(seen(Mask::sliding_window(2, 1)) == "..xxx. ...xxx ....xx");
  CHECK(seen(Mask::sliding_window(2, 1) & Mask::causal()) == "..xx.. ...xx. ....xx");
  CHECK(seen(Mask::sliding_window(2, 2) & Mask::sliding_window(4, 1)) == "..xxx. ...xxx ....xx");
  CHECK(seen(Mask::sliding_window(INT64_MAX)) == "xxxx.. xxxxx. xxxxxx");
  CHECK(seen(Mask::sliding_window(1, INT64_MAX)) == "...xxx ....xx .....x");
  CHECK(positions_of(shape, Mask::sliding_window(2)) == std::vector{3, 4, 5});
}

TEMPLATE_TEST_CASE("documents and windows combine with other masks at any width", "", float, half) {
  for (int const keys : {19, 1024, 1025, 8199}) {
    INFO(keys << " keys");
    // A sample's three queries lie on both sides of a boundary.
    keel::AttentionShape const shape{2, keys < 100 ? 2 : 1, 3, keys};
    std::vector const starts{0, keys / 7, keys - 1, keys, keys + 2, 2 * keys - 2, 2 * keys};
    std::vector const left{keys / 5, 1};
    std::vector const right{0, 1};
    int const window = keys - keys / 6;
    std::vector<std::uint8_t> pattern;
    for (double const draw : noise(keys, 3)) pattern.push_back(draw > -0.5 ? 1 : 0);
    auto const together = [&](int sample, int own, int key) {
      return std::ranges::upper_bound(starts, sample * keys + own) ==
             std::ranges::upper_bound(starts, sample * keys + key);
    };
    auto const by_all = [&](int sample, int own, int key) {
      auto const b = static_cast<std::size_t>(sample);
      return together(sample, own, key) && key > own - window && key <= own && key >= left[b] &&
             key < keys - right[b] && pattern[static_cast<std::size_t>(key)] != 0;
    };
    Counts const offsets(starts);
    Counts const lefts(left);
    Counts const rights(right);
    Words const flags(pattern);
    Mask const documents = Mask::documents(offsets.span());
    check_compact<TestType>(shape, documents, dense_flags(shape, together));
    check_compact<TestType>(shape,
                            Mask::causal() & documents & Mask::sliding_window(window, 1) &
                                Mask::left_padding(lefts.span()) &
                                Mask::right_padding(rights.span()) &
                                Mask::keep(flags.data(), {1, 1, 1, keys}),
                            dense_flags(shape, by_all));
  }
}

TEST_CASE("a row with nothing kept gives zeros") {
  Words<std::uint8_t> const flags({0, 0, 0});
  Counts const all({7});
  for (Mask const& mask : {Mask::keep(flags.data(), {1, 1, 1, 3}), Mask::left_padding(all.span()),
                           Mask::right_padding(all.span())}) {
    auto const got = set_micro_batch<float>(backend(), {1, 2, 3}, {1, 1, 1}, {1, 1, 1, 3}, mask, 1);
    CHECK(got.y == Reals{0, 0, 0});
    CHECK(got.dx == Reals{0, 0, 0});
  }
}

TEST_CASE("NaN stays out where it is masked, and shows where it is kept") {
  Words<std::uint8_t> const flags({1, 1, 0});
  double const nan = not_a_number();
  auto const got = set_micro_batch<float>(backend(), {1, 2, nan, nan, 2, 3}, Reals(6, 1),
                                          {1, 1, 2, 3}, Mask::keep(flags.data(), {1, 1, 1, 3}), 1);
  check_close(got.y, {0.2689414214, 0.7310585786, 0, nan, nan, 0}, 0);
  check_close(got.dx, {0, 0, 0, nan, nan, 0}, 1);
}

TEST_CASE("masked softmax works in place and has the gradient of its forward pass") {
  keel::AttentionShape const shape{1, 1, 3, 5};
  Reals const x = noise(15, 1, 2);
  Reals const dy = noise(15, 2);
  auto const apart = set_micro_batch<float>(backend(), x, dy, shape, Mask::causal(), 0.7);
  auto const forward = [&](Reals const& at) {
    auto y = array_of(at);
    keel::masked_softmax(backend(), y.data(), y.data(), shape, Mask::causal(), 0.7);
    return y;
  };
  auto const grads = array_of(dy);
  keel::masked_softmax_backward(backend(), grads.data(), grads.data(), forward(x).data(), shape,
                                Mask::causal(), 0.7);
  CHECK(reals(grads) == apart.dx);
  check_differences(x, apart.dx, [&](Reals const& at) { return dot(reals(forward(at)), dy); });
}

#if !defined(__CUDACC__)
// Only some processors stream, and only large outputs, so this asks for it.
TEST_CASE("a gradient that streams past the caches has the same bits") {
  using namespace keel::detail;
  keel::AttentionShape const shape{1, 2, 70, 71};
  std::size_t const count = 9940;
  Array const y(random_values<float>(count, 1));
  Array const dy(random_values<float>(count, 2));
  auto const expected = output<half>(y.size());
  keel::masked_softmax_backward(backend(), expected.data(), dy.data(), y.data(), shape,
                                Mask::causal(), 0.5);
  LayerCall call(backend(), "streaming");
  KeyMask const mask = MaskCheck::fit(call, Mask::causal(), shape);
  std::vector<float> scratch(71);
  auto const dx = output<half>(y.size(), 3);
  MaskedSoftmaxBackward<half, float, float> const op{dx.data(), dy.data(), y.data(), mask, 0.5};
  dispatch(keel::select_isa(),
           RowsTask<MaskedSoftmaxBackward<half, float, float>>{op, 0, 140, scratch.data(), true});
  CHECK(same_bits(dx.get(), expected.get()));
}
#endif

TEST_CASE("a mask that does not fit is refused") {
  STATIC_REQUIRE(!std::is_default_constructible_v<Mask>);
  auto const x = array_of(Reals(25));
  Words const flags{std::vector<std::uint8_t>(24)};
  Counts const three({0, 0, 0});
  auto const run = [&](Mask const& mask, keel::AttentionShape shape = {2, 1, 3, 4},
                       double scale = 1) {
    keel::masked_softmax(backend(), x.data(), x.data(), shape, mask, scale);
  };
  check_refused([&] { run(Mask::keep(flags.data(), {2, 1, 4, 3})); },
                {"{2, 1, 4, 3}", "{2, 1, 3, 4}"});
  check_refused([&] { run(Mask::keep(flags.data(), {2, 1, 3, 1})); }, {"{2, 1, 3, 1}"});
  check_refused([&] { run(Mask::keep<bool>(nullptr, {1, 1, 1, 4})); }, {"mask", "null"});
  check_refused([&] { run(Mask::left_padding(three.span())); }, {"3 counts", "batch of 2"});
  check_refused([&] { run(Mask::right_padding({})); }, {"right padding", "0 counts"});
  check_refused([&] { run(Mask::causal(), {2, 1, 4, 3}); }, {"4 queries", "3 keys"});
  check_refused([&] { run(Mask::none(), {2, -1, 3, 4}); }, {"negative", "-1"});
  check_refused([&] { run(Mask::none(), {1, 1, 1, 1LL << 31}); }, {"2^30", "2147483648"});
  check_refused([&] { run(Mask::none(), {2, 1, 3, 4}, 0); }, {"scale", "is 0"});
  check_refused([&] { return Mask::left_padding({}) & Mask::left_padding({}); },
                {"left_padding", "two"});
  check_refused(
      [&] {
        keel::masked_softmax(backend(), x.data() + 1, x.data(), {2, 1, 3, 4}, Mask::none(), 1);
      },
      {"masked_softmax's x", "overlaps"});
  run(Mask::causal(), {0, 1, 3, 4});
  run(Mask::none(), {2, 1, 3, 0});
  CHECK(reals(x) == Reals(25));

  Counts const negative({0, -2});
#if defined(__CUDACC__)
  run(Mask::left_padding(negative.span()));
  check_close(slice(reals(x), 11, 2), {0.25, not_a_number()}, 0);
#else
  check_refused([&] { run(Mask::left_padding(negative.span())); }, {"sample 1", "-2"});
#endif
}

TEST_CASE("bad windows and document offsets are refused") {
  auto const x = array_of(Reals(32));
  auto const run = [&](Mask const& mask, keel::AttentionShape shape = {2, 1, 4, 4}) {
    keel::masked_softmax(backend(), x.data(), x.data(), shape, mask, 1);
  };
  Counts const good({0, 3, 8});
  Mask const documents = Mask::documents(good.span());
  check_refused([] { return Mask::sliding_window(0); }, {"window's size", "is 0"});
  check_refused([] { return Mask::sliding_window(4, -1); }, {"ahead", "is -1"});
  check_refused([&] { return documents & documents; }, {"documents", "two"});
  check_refused([&] { run(Mask::sliding_window(2, 1), {1, 1, 4, 3}); }, {"window", "4 queries"});
  check_refused([&] { run(documents, {2, 1, 8, 2}); }, {"documents", "8 queries", "2 keys"});
  check_refused([&] { run(documents, {4, 0, 1, 1 << 29}); }, {"2^31", "2147483648"});
  check_refused([&] { run(Mask::documents({})); }, {"document offsets", "number is 0"});
  check_refused([&] { run(Mask::documents(good.span().first(1))); }, {"is 8", "number is 1"});
  check_refused([&] { keel::position_ids(backend(), good.data(), {1, 1, 1, 8}, documents); },
                {"document offsets", "overlaps"});
  run(Mask::documents(good.span().first(1)), {0, 1, 4, 4});
  CHECK(reals(x) == Reals(32));

  struct Fault {
    std::vector<int> offsets;
    char const* message;
    std::size_t first_spoiled;  ///< On CUDA, where nothing can be refused without waiting.
  };
  for (Fault const& fault : std::vector<Fault>{{{3, 5}, "run from 3 to 5", 0},
                                               {{1, 3, 8}, "run from 1 to 8", 0},
                                               {{0, 3, 9}, "run from 0 to 9", 0},
                                               {{0, -1, 8}, "fall from 0 to -1 at index 1", 0},
                                               {{0, 99, 8}, "fall from 99 to 8 at index 2", 0},
                                               {{0, 2, 1, 8}, "fall from 2 to 1 at index 2", 2}}) {
    INFO(fault.message);
    Counts const offsets(fault.offsets);
    Mask const mask = Mask::documents(offsets.span());
    keel::AttentionShape const shape{2, 1, 4, 4};
    auto const attend = [&] {
      return set_micro_batch<float>(backend(), Reals(32), Reals(32), shape, mask, 1);
    };
#if defined(__CUDACC__)
    Attention const got = attend();
    std::vector<int> const positions = positions_of(shape, mask);
    for (std::size_t row = 0; row < 8; ++row) {
      bool const spoiled = row >= fault.first_spoiled;
      CHECK((std::isnan(got.y[4 * row]) == spoiled && std::isnan(got.dx[4 * row]) == spoiled));
      CHECK(positions[row] == (spoiled ? 0 : static_cast<int>(row)));
    }
#else
    check_refused(attend, {"masked_softmax's document offsets", fault.message});
    check_refused([&] { return positions_of(shape, mask); }, {fault.message});
#endif
  }
}

TEST_CASE("position ids restart in each document, and pass over its padding") {
  Counts const offsets({0, 3, 6, 8, 12});
  Counts const left({1, 0});
  Counts const right({0, 2});
  Words<std::uint8_t> const flags({1, 1, 1, 0, 1, 1});
  Mask const mask = Mask::causal() & Mask::documents(offsets.span());
  CHECK(positions_of({2, 4, 6, 6},
                     mask & Mask::left_padding(left.span()) & Mask::right_padding(right.span())) ==
        std::vector{0, 0, 1, 0, 1, 2, 0, 1, 0, 1, 0, 0});
  CHECK(positions_of({2, 4, 2, 6}, mask) == std::vector{1, 2, 2, 3});
  CHECK(positions_of({2, 4, 4, 6}, mask & Mask::keep(flags.data(), {1, 1, 1, 6})) ==
        std::vector{2, 0, 0, 1, 0, 0, 1, 2});

  std::vector starts{0};
  std::vector<int> expected;
  for (int const length : {300, 1, 1, 0, 700, 33, 256, 2, 5}) {
    starts.push_back(starts.back() + length);
    for (int i = 0; i < length; ++i) expected.push_back(i);
  }
  Counts const many(starts);
  CHECK(positions_of({1, 1, starts.back(), starts.back()}, Mask::documents(many.span())) ==
        expected);
}

TEST_CASE("position ids count the kept keys") {
  Counts const pads({2, 0, 9});
  Mask const left = Mask::causal() & Mask::left_padding(pads.span());
  CHECK(positions_of({3, 12, 4, 4}, left) == std::vector{0, 0, 0, 1, 0, 1, 2, 3, 0, 0, 0, 0});
  CHECK(positions_of({3, 12, 1, 1000}, left) == std::vector{997, 999, 990});
  CHECK(positions_of({3, 1, 3, 3}, Mask::right_padding(pads.span())) ==
        std::vector{0, 0, 0, 0, 1, 2, 0, 0, 0});

  std::vector<std::uint8_t> kept;
  std::vector<int> expected;
  int seen = 0;
  for (double const draw : noise(700, 1)) {
    kept.push_back(draw > 0 ? 1 : 0);
    expected.push_back(draw > 0 ? seen++ : 0);
  }
  Words const flags(kept);
  CHECK(positions_of({1, 2, 700, 700}, Mask::keep(flags.data(), {1, 1, 1, 700})) == expected);
  check_refused([&] { return positions_of({1, 1, 2, 2}, Mask::keep(flags.data(), {1, 1, 2, 2})); },
                {"{1, 1, 2, 2}"});
  check_refused([&] { return positions_of({1, 1, 3, 2}, Mask::none()); }, {"3 queries", "2 keys"});
}

}  // namespace test
