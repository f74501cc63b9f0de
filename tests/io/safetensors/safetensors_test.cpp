#include <cmath>
#include <string>

#include <keel/io/safetensors.hpp>

#include "support/folder.hpp"

namespace test {
namespace {

using keel::SafetensorsFile;

template <std::copyable T>
std::string bytes_of(std::initializer_list<T> values) {
  return {reinterpret_cast<char const*>(values.begin()), values.size() * sizeof(T)};
}

std::string file_of(std::string const& header, std::string const& data) {
  return bytes_of<std::uint64_t>({header.size()}) + header + data;
}

std::string entry(std::string const& name, std::string const& dtype, std::string const& shape,
                  std::string const& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

SafetensorsFile open(Folder const& folder, std::string const& content) {
  write_file(folder / "model.st", content);
  return SafetensorsFile(folder / "model.st");
}

void check_bad(std::string const& content, std::string_view cause) {
  check_refused([&] { return open(Folder(), content); }, {"model.st", cause});
}

void check_bad(std::string const& entries, std::size_t data_bytes, std::string_view cause) {
  check_bad(file_of("{" + entries + "}", std::string(data_bytes, 'x')), cause);
}

std::string sample(std::size_t spaces) {
  return file_of("{" + entry("w", "F32", "2,2", "1,17") + "," + entry("flag", "BOOL", "", "0,1") +
                     "," + entry("h", "F16", "2", "17,21") + "," +
                     entry("b", "BF16", "1", "21,23") + "," + entry("none", "F32", "0,9", "17,17") +
                     "," + entry("d", "F64", "", "23,31") + "," + entry("q", "F4", "2,2", "31,33") +
                     R"(,"__metadata__":{"format":"pt","caf\u00e9":""}})" +
                     std::string(spaces, ' '),
                 "\1" + bytes_of<float>({1, -2.5F, 70000, NAN}) +
                     bytes_of<std::uint16_t>({0x3c00, 0xfc00, 0x4049}) +
                     bytes_of<double>({1 + 0x1p-11 + 0x1p-40}) + "ab");
}

}  // namespace

TEST_CASE("a safetensors file is read at any alignment") {
  for (std::size_t spaces = 0; spaces < 8; ++spaces) {
    Folder const folder;
    SafetensorsFile opened = open(folder, sample(spaces));
    SafetensorsFile const file = std::move(opened);
    REQUIRE(file.tensors().size() == 7);
    CHECK(file.tensors().front().name == "b");
    CHECK(file.metadata() == SafetensorsFile::Metadata{{"format", "pt"}, {"caf\xc3\xa9", ""}});
    CHECK(file.at("w").shape == keel::Shape{2, 2});
    CHECK(file.at("flag").count == 1);
    CHECK(file.at("q").dtype == "F4");
    CHECK(file.at("q").bytes[1] == std::byte{'b'});
    CHECK(file.find("x") == nullptr);
    auto const w = file.read<float>("w");
    CHECK((w[0] == 1 && w[1] == -2.5F && w[2] == 70000 && std::isnan(w[3])));
    CHECK(file.read<keel::half>("w")[2].bits == 0x7c00);
    CHECK(file.read<float>("h") == std::vector<float>{1, -INFINITY});
    CHECK(file.read<keel::half>("b")[0] == 3.140625F);
    CHECK(file.read<keel::half>("d")[0].bits == 0x3c01);  // Through a float it would round down.
    CHECK(file.read<float>("none").empty());
  }
}

TEST_CASE("8-bit floats are converted") {
  auto const values = [](std::string const& dtype) {
    std::string const codes("\x01\xc0\x7b\x7c\x7f\x80");
    auto read =
        open(Folder(), file_of("{" + entry("q", dtype, "6", "0,6") + "}", codes)).read<float>("q");
    for (float& value : read) value = std::isnan(value) ? -7 : value;
    return read;
  };
  using Floats = std::vector<float>;
  CHECK(values("F8_E4M3") == Floats{0x1p-9F, -2, 352, 384, -7, 0});
  CHECK(values("F8_E5M2") == Floats{0x1p-16F, -2, 57344, INFINITY, -7, 0});
  CHECK(values("F8_E4M3FNUZ") == Floats{0x1p-10F, -1, 176, 192, 240, -7});
  CHECK(values("F8_E5M2FNUZ") == Floats{0x1p-17F, -1, 28672, 32768, 57344, -7});
  CHECK(values("F8_E8M0") == Floats{0x1p-126F, 0x1p65F, 0x1p-4F, 0x1p-3F, 1, 2});
}

TEST_CASE("small floats are read as codes, and fp4 also as values") {
  Folder const folder;
  auto const holding = [&](std::string const& dtype, std::string const& shape) {
    return open(folder, file_of("{" + entry("q", dtype, shape, "0,2") + "}", "\x21\xf7"));
  };
  CHECK(holding("F8_E4M3", "2").read<keel::e4m3>("q")[1].bits == 0xf7);
  CHECK(holding("F8_E5M2", "2").read<keel::e5m2>("q")[0].bits == 0x21);
  CHECK(holding("F8_E8M0", "2").read<keel::e8m0>("q")[1].bits == 0xf7);
  CHECK(holding("U8", "2").read<keel::e2m1x2>("q")[1].bits == 0xf7);

  SafetensorsFile const fp4 = holding("F4", "1,4");
  CHECK(fp4.read<float>("q") == std::vector<float>{0.5F, 1, 6, -6});
  std::vector<keel::e2m1x2> pairs = fp4.read<keel::e2m1x2>("q");
  REQUIRE(pairs.size() == 2);
  CHECK(static_cast<float>(pairs[0].second()) == 1);
  check_refused([&] { fp4.read("q", pairs.data(), {1, 2}); }, {"'q'", "{1, 4}", "{1, 2}"});
  check_refused([&] { fp4.read<keel::e2m1x2>("q", nullptr, {1, 4}); }, {"'q'", "null"});
  check_refused([&] { return fp4.read<keel::e4m3>("q"); }, {"'q'", "is F4, not F8_E4M3"});
}

TEST_CASE("a safetensors file may hold nothing") {
  CHECK(open(Folder(), file_of("{}", "")).tensors().empty());
  CHECK(open(Folder(), file_of(R"({"__metadata__":null})", "")).metadata().empty());
}

TEST_CASE("reading a tensor checks its name, shape and type") {
  Folder const folder;
  SafetensorsFile const file = open(folder, sample(0));
  std::vector<float> to(4);
  file.read("w", to.data(), {2, 2});
  CHECK(to[1] == -2.5F);
  check_refused([&] { file.read("w", to.data(), {4, 1}); }, {"'w'", "{2, 2}", "{4, 1}"});
  check_refused([&] { file.read<float>("w", nullptr, {2, 2}); }, {"'w'", "null"});
  check_refused([&] { return file.read<float>("flag"); }, {"'flag'", "BOOL"});
  check_refused([&] { return file.at("lost"); }, {"model.st", "'lost'"});
}

TEST_CASE("a path that is no file is refused") {
  Folder const folder;
  check_refused<std::system_error>([&] { return SafetensorsFile(folder / "lost"); },
                                   {"cannot open", "/lost"});
  check_refused([&] { return SafetensorsFile(folder.path()); }, {"not a regular file"});
}

TEST_CASE("a safetensors file that is cut anywhere is refused") {
  std::string const whole = sample(3);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    check_bad(whole.substr(0, size), size < 8 ? "too few" : "cut short");
  }
}

TEST_CASE("a malformed safetensors header is refused with its cause") {
  std::string const a = entry("a", "U8", "4", "0,4");
  check_bad(bytes_of<std::uint64_t>({100'000'001}) + "{}", "100000001");
  check_bad(bytes_of<std::uint64_t>({~std::uint64_t{0}}) + "{}", "18446744073709551615");
  check_bad(file_of("", ""), "start with '{'");
  check_bad(file_of(" []", ""), "start with '{'");
  check_bad(file_of("{} {}", ""), "not valid JSON");
  check_bad(file_of(std::string("{}\0junk", 7), ""), "zero byte at offset 2");
  check_bad(entry("\xff", "U8", "0", "0,0"), 0, "UTF-8");
  check_bad(a + "," + a, 4, "'a' appears twice");
  check_bad(R"("a":{"shape":[],"shape":[]})", 0, "'shape' appears twice");
  check_bad(R"("__metadata__":{},"__metadata__":{})", 0, "'__metadata__' appears twice");
  check_bad(R"("__metadata__":{"k":"1","k":"2"})", 0, "'k' appears twice");
  check_bad(R"("__metadata__":{"k":7})", 0, "must be a string, but holds the number 7");
  check_bad(R"("__metadata__":{"k":{}})", 0, "holds an object");
  check_bad(R"("a":true)", 0, "must be an object, but is true");
  check_bad(R"("a":null)", 0, "must be an object, but is null");
  check_bad(R"("a":{"colour":)" + std::string(100000, '['), 0, "limit of 128 levels");
  check_bad(R"("a":{"shape":[],"data_offsets":[0,0]})", 0, "no dtype");
  check_bad(R"("a":{"dtype":"U8","data_offsets":[0,0]})", 0, "no shape");
  check_bad(R"("a":{"dtype":"U8","shape":[]})", 0, "no data_offsets");
  check_bad(entry("a", "F128", "1", "0,16"), 16, "unknown dtype 'F128'");
  check_bad(entry("a", "U8", "-4", "0,4"), 4, "-4");
  check_bad(entry("a", "U8", "4.0", "0,4"), 4, "4.0");
  check_bad(entry("a", "U8", "4", "0,9223372036854775808"), 4, "9223372036854775808");
  check_bad(entry("a", "U8", std::string(1'000'000, '['), "0,4"), 4, "holds a list");
  std::string ones = "1";
  for (int i = 0; i < 64; ++i) ones += ",1";
  check_bad(entry("a", "U8", ones, "0,1"), 1, "more than 64");
}

TEST_CASE("safetensors ranges must fit their shapes and cover the data exactly") {
  std::string const a = entry("a", "U8", "4", "0,4") + ",";
  check_bad(entry("a", "U8", "4", "0,2,4"), 4, "3 data_offsets");
  check_bad(entry("a", "U8", "4", "4,0"), 4, "before it begins");
  check_bad(entry("a", "F32", "4", "0,4"), 4, "takes 16");
  check_bad(entry("a", "F4", "3", "0,2"), 2, "whole bytes");
  check_bad(entry("a", "U8", "4294967296,4294967296", "0,0"), 0, "more than 2^43");
  check_bad(a + entry("b", "U8", "4", "5,9"), 9, "gap from 4");
  check_bad(a + entry("b", "U8", "4", "3,7"), 7, "overlaps 'a'");
  check_bad(a + entry("b", "U8", "4", "4,8"), 11, "3 bytes after");
}

TEST_CASE("leading white space and unknown fields are read as the reference reader does") {
  Folder const folder;
  std::string const header =
      " \n"
      R"({"w":{"note":{"dtype":[1,-2.5,null,{"shape":true}]},"dtype":"F32","x":-1,)"
      R"("shape":[1],"y":"text","data_offsets":[0,4],"z":[]}})";
  CHECK(open(folder, file_of(header, bytes_of<float>({3}))).read<float>("w") ==
        std::vector<float>{3});
}

}  // namespace test
