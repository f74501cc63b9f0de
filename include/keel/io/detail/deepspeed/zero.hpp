#pragma once

#include <cstdint>
#include <string_view>

#include <keel/io/detail/deepspeed/source.hpp>

// The zero_optimization section.
namespace keel::detail::deepspeed {

inline int read_stage(Source& source) {
  constexpr char const* key = "zero_optimization.stage";
  std::string_view const name = source.name_in_use({key, "zero_optimization"});
  // The oldest form is a switch for stage 1.
  JsonNode const* const node = source.read(name);
  auto const on = name != key ? node->flag() : std::nullopt;
  auto const forced = source.options.overrides.zero_stage;
  Found<std::int64_t> stage{forced.value_or(on == true), forced ? Origin::program : Origin::file};
  if (!on) {
    stage = source.find<std::int64_t>(name, 0, &DeepSpeedValues::zero_stage);
  } else if (stage.value != static_cast<std::int64_t>(*on)) {
    source.overridden(name, node->shown(), to_json(stage.value));
  }
  if (stage.value < 0 || stage.value > 3) {
    refuse(name, " must be 0, 1, 2 or 3, but is ", stage.value);
  }
  return static_cast<int>(source.record(key, stage));
}

inline bool read_offload(Source& source) {
  constexpr char const* key = "zero_optimization.offload_optimizer.device";
  std::string_view const name = source.name_in_use({key, "zero_optimization.cpu_offload"});
  Found<bool> offload{};
  if (name != key || !source.has(key) || source.is_auto(key)) {
    offload = source.find(name, false, &DeepSpeedValues::offload);
  } else {
    std::string_view const device = source.choice(key, {"none", "cpu", "nvme"});
    auto const forced = source.options.overrides.offload;
    offload = {forced.value_or(device != "none"), forced ? Origin::program : Origin::file};
    if (offload.value != (device != "none")) {
      source.overridden(key, device, offload.value ? "cpu" : "none");
    } else if (device == "nvme") {
      source.warn(key, " is nvme, but keel offloads to host memory only, so the state is there");
    }
  }
  source.record_word(key, offload.value ? "cpu" : "none", offload.origin);
  return offload.value;
}

inline Sharding read_sharding(Source& source) {
  Sharding sharding{.stage = read_stage(source), .offload = read_offload(source)};
  std::string_view const bucket =
      source.name_in_use({"zero_optimization.reduce_bucket_size",
                          "zero_optimization.allgather_bucket_size", "allgather_size"});
  Found size = source.find(bucket, default_bucket, &DeepSpeedValues::bucket_elements);
  // Hugging Face works "auto" out from the model. It changes no result, so keel's own size will do.
  bool const no_gather_size = size.value == 0 && bucket.find("allgather") != std::string_view::npos;
  if (size.origin == Origin::unresolved || no_gather_size) size = {default_bucket, Origin::implied};
  check_range(bucket, size.value, 1, max_whole);
  sharding.bucket_elements = source.record(bucket, size);
  return sharding;
}

}  // namespace keel::detail::deepspeed
