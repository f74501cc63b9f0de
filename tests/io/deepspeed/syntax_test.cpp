#include <string>
#include <system_error>

#include "io/deepspeed/support.hpp"

namespace test {

std::string const clean_config = R"({
  "train_batch_size": 32,
  "fp16": {"enabled": true},
  "optimizer": {"type": "AdamW", "params": {"lr": 0.0002, "betas": [0.8, 0.95]}},
  "zero_optimization": {"stage": 2, "reduce_bucket_size": 200000000}
})";

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  REQUIRE(text.find(from) != std::string::npos);
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string utf16(std::string const& ascii, bool big_endian) {
  std::string bytes = big_endian ? "\xfe\xff" : "\xff\xfe";
  for (char const c : ascii) bytes += big_endian ? std::string{'\0', c} : std::string{c, '\0'};
  return bytes;
}

TEST_CASE("a config as people save it reads like a clean one") {
  auto const edit = [](std::string_view from, std::string_view to) {
    return replaced(clean_config, from, to);
  };
  std::string const expected = policies(keel::parse_deepspeed(clean_config));
  check_mentions(expected, {"fp16", "lr = 2e-04", "beta1 = 0.8", "stage = 2", "samples = 32",
                            "bucket_elements = 200000000"});
  for (std::string const& text : {
           edit("\n", "\r\n"),
           edit("\n", " // a \"note\", it's {\r"),
           edit("\n", " # caf\xe9 in Latin-1\n"),
           edit(",", " /* one,\n two */ ,"),
           edit("}", ", /* last */ }"),
           edit("]", ",]"),
           edit("200000000", "2e8"),
           edit("200000000", "\"2E8\""),
           edit("32", "32.0"),
           edit("32", "\" 32 \""),
           edit("true", "\"True\""),
           edit("true", R"(True, "loss_scale": None, "auto_cast": False)"),
           edit("{\"enabled\": true}", "true"),
           edit("AdamW", "adamw"),
           edit("\"", "'"),
           edit(" ", "\xc2\xa0"),
           edit("32,", R"(32, "scheduler": null, "_url": "http://a/*b#c,]\"",)"),
           edit("32,", "32, \"_who\": \"Ren\xe9\","),
           "\xef\xbb\xbf" + clean_config,
           utf16(edit("\n", "\r\n"), false),
           utf16(clean_config, true),
       }) {
    INFO(text);
    CHECK(policies(keel::parse_deepspeed(text)) == expected);
  }
}

TEST_CASE("a syntax error gives its line and column") {
  check_unreadable("{\r\n /* \xc3\xa9 */ \"a\": SIZE\r\n}", {"line 2, column 15", "SIZE"});
  check_unreadable(utf16("{\n\"a\" 1}", false), {"line 2, column 5", "expected ':'"});
  check_unreadable("{\"a\": 1\n", {"line 2, column 1", "at the end"});
  check_unreadable("{\"a\": 1e999}", {"line 1, column 11", "overflow"});
  check_unreadable("{\"a\": 1,, }", {"line 1, column 9"});
  check_unreadable("{,}", {"line 1, column 2"});
  check_unreadable("{}\n x", {"line 2, column 2"});
  check_unreadable("{\n  /* open", {"line 2, column 3", "never ends"});
  check_unreadable(std::string("{}\0{", 4), {"line 1, column 3", "zero byte"});
  check_unreadable(" // nothing\n", {"empty"});
  check_unreadable("[1, 2]", {"must be an object", "a list of 2"});
}

TEST_CASE("the last of a repeated key counts, with a warning") {
  auto const config = with(R"("zero_optimization": {"stage": 1, "stage": 3})");
  CHECK(config.sharding.stage == 3);
  check_mentions(one_text(config.warnings), {"'zero_optimization.stage' appears twice"});
}

TEST_CASE("limits on size, nesting and values hold at their edges") {
  auto const nested = [](std::size_t levels) {
    return "\"_\": " + std::string(levels - 1, '[') + std::string(levels - 1, ']');
  };
  CHECK(with(nested(32)).batch.samples == 8);
  check_bad(nested(33), {"nesting", "32"});
  std::string zeros;
  for (int i = 0; i < 20'000 - 3; ++i) zeros += "0,";
  CHECK(with("\"_\": [" + zeros + "]").batch.samples == 8);
  check_unreadable("[0, 0, 0, " + zeros + "]", {"20000 values"});
  std::string padded = clean_config + '#';
  padded.resize(1 << 20, '-');
  CHECK(keel::parse_deepspeed(padded).batch.samples == 32);
  check_unreadable(padded + '-', {"1 MiB"});
  check_refused([] { return keel::read_deepspeed("/dev/zero"); }, {"'/dev/zero'", "1 MiB"});
}

TEST_CASE("a config that cannot be read is named") {
  check_refused<std::system_error>([] { return keel::read_deepspeed("no-such.json"); },
                                   {"'no-such.json'", "No such file"});
  check_refused<std::system_error>([] { return keel::read_deepspeed("."); }, {"directory"});
}

TEST_CASE("a file's text stays one line of UTF-8 in messages") {
  std::string long_key = "x";
  for (int i = 0; i < 100; ++i) long_key += "\xc3\xa9";
  auto const config = with("\"a\xff\\n\\u001b\": 1, \"" + long_key + "\": 2");
  check_mentions(one_text(config.ignored), {"a\xef\xbf\xbd??: ", long_key.substr(0, 81) + "...: "});
}

}  // namespace test
