// checkpoint_fuzz --reader=safetensors|index|manifest [libFuzzer's arguments]
//
// A reader may refuse its input with std::invalid_argument. Any other exception is a finding, as is
// a result that breaks one of the promises below.

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>

#include <keel/io/detail/checkpoint/shard.hpp>
#include <keel/io/detail/safetensors/file_set.hpp>
#include <keel/io/safetensors.hpp>

namespace {

using namespace keel::detail::disk;

void require(bool holds) {
  if (!holds) std::abort();
}

void require_inside(std::string const& name) {
  require((Path("/model") / name.c_str()).lexically_normal().string().starts_with("/model/"));
}

/// A file in memory.
Path file_with(std::string_view content) {
  static int const file = memfd_create("input", 0);
  require(ftruncate(file, 0) == 0);
  require(pwrite(file, content.data(), content.size(), 0) == std::ssize(content));
  return "/proc/self/fd/" + std::to_string(file);
}

void fuzz_safetensors(std::string_view input) {
  Path const path = file_with(input);
  keel::SafetensorsFile const file(path);
  std::uint64_t covered = 0;
  std::memcpy(&covered, input.data(), length_bytes);
  std::int64_t head_bytes = 0;
  auto const start = length_bytes + static_cast<std::int64_t>(covered);
  for (keel::StoredTensor const& tensor : file.tensors()) {
    require(file.find(tensor.name) == &tensor);
    covered += tensor.bytes.size();
    if (is_convertible_float(tensor.dtype))
      require(std::ssize(file.read<keel::half>(tensor.name)) == tensor.count);
    if (auto const key = ArrayKey::from(tensor.name)) require(key->offset >= 0);
    if (tensor.name == checksums_key) head_bytes = start + std::ssize(tensor.bytes);
  }
  require(length_bytes + covered == input.size());

  // Then as a shard, whose manifest vouches for whatever head it has.
  auto const head = bytes_of(input.substr(0, static_cast<std::size_t>(head_bytes)));
  SavedShard const shard{"", std::ssize(input), head_bytes, to_hex(hash_of(head))};
  File const shard_file = File::open(path);
  BlockReader reader(shard_file);
  for (CheckedEntry const& entry : read_shard_head(shard_file, shard, 1 << 18)) {
    std::int64_t seen = 0;
    reader.read(entry, 1, entry.bytes, [&](auto bytes) { seen += std::ssize(bytes); });
    require(seen == entry.bytes - 1);
  }
}

void fuzz_index(std::string_view input) {
  for (auto const& [tensor, file] : parse_index("index", input)) require_inside(file);
}

void fuzz_manifest(std::string_view input) {
  // No mutation would get past the checksum.
  std::string const rest(input.substr(std::min(seal_bytes, input.size())));
  Manifest const manifest = parse_manifest("manifest", seal_of(rest) + rest);
  for (SavedModel const& model : manifest.models) {
    for (SavedShard const& shard : model.shards) require_inside(shard.file);
  }
  try {
    std::string const text = manifest_text(manifest);
    require(manifest_text(parse_manifest("again", text)) == text);
  } catch (std::invalid_argument const&) {
    require(false);
  }
}

void (*fuzz)(std::string_view) = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (std::string_view const argument : std::span(*argv, static_cast<std::size_t>(*argc))) {
    if (argument == "--reader=safetensors") fuzz = fuzz_safetensors;
    if (argument == "--reader=index") fuzz = fuzz_index;
    if (argument == "--reader=manifest") fuzz = fuzz_manifest;
  }
  if (fuzz != nullptr) return 0;
  std::fputs("Give --reader=safetensors, --reader=index or --reader=manifest.\n", stderr);
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(std::uint8_t const* data, std::size_t size) {
  try {
    fuzz({reinterpret_cast<char const*>(data), size});
  } catch (std::invalid_argument const& error) {
    require(std::string_view(error.what()).starts_with("keel: "));
  }
  return 0;
}
