#pragma once

#include <cerrno>
#include <concepts>
#include <cstddef>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <variant>

#include <keel/io/deepspeed_config.hpp>
#include <keel/io/detail/deepspeed/audit.hpp>
#include <keel/io/detail/deepspeed/batch.hpp>
#include <keel/io/detail/deepspeed/optimizer.hpp>
#include <keel/io/detail/deepspeed/precision.hpp>
#include <keel/io/detail/deepspeed/zero.hpp>
#include <keel/io/detail/file/loose_json.hpp>

// Reads DeepSpeed's ds_config.json into keel's policies. Link keel::deepspeed.
namespace keel {
namespace detail::deepspeed {

inline void refuse_unresolved(AnyDeepSpeedConfig const& config) {
  std::string keys;
  for (DeepSpeedSetting const& setting : config.settings) {
    if (setting.origin == Origin::unresolved) keys += concat(keys.empty() ? "" : ", ", setting.key);
  }
  if (keys.empty()) return;
  refuse("these are \"auto\" or absent, and the program gives no value for them: ", keys);
}

inline AnyDeepSpeedConfig resolve(std::string_view bytes, DeepSpeedOptions const& options) {
  LooseJson const file(bytes);
  if (file.root.kind != JsonNode::Kind::object) {
    refuse("a config must be an object, but this is ", file.root.shown());
  }
  AnyDeepSpeedConfig config;
  Source source(file.root, options, config);
  for (std::string const& key : file.repeated) {
    source.warn("the key '", key, "' appears twice; the last one counts");
  }
  Optimization optimization(source);
  Audit const audit(source, optimization.type());
  config.batch = BatchTriple(source).resolve();
  config.sharding = read_sharding(source);
  optimization.read();
  config.precision = read_precision(source);
  config.scale = read_scale(source);
  audit.list_unread();
  if (!options.allow_unresolved) refuse_unresolved(config);
  return config;
}

/// Refuses a rule that a `DeepSpeedConfig` cannot hold, so that none stands in for it.
inline DeepSpeedConfig narrow(AnyDeepSpeedConfig any, std::string_view name) {
  using Rule = decltype(DeepSpeedConfig::rule);
  auto const held = [&]<class Named>(Named const& rule) -> Rule {
    if constexpr (std::convertible_to<Named, Rule>) {
      return rule;
    } else {
      refuse(name, ": optimizer.type is \"", Named::name(),
             "\", which this program is not built for; it would have to read the config with "
             "read_any_deepspeed or parse_any_deepspeed");
    }
  };
  return {any.precision,
          std::visit(held, any.rule),
          any.scale,
          any.clip,
          any.schedule,
          any.sharding,
          any.batch,
          any.steps,
          std::move(any.settings),
          std::move(any.ignored),
          std::move(any.warnings)};
}

/// Reads a pipe too, and never more than `limit` bytes.
inline std::string read_start(std::string const& path, std::size_t limit) {
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  std::string bytes(limit, '\0');
  std::unique_ptr<std::FILE, Close> const file(std::fopen(path.c_str(), "rb"));
  if (file) bytes.resize(std::fread(bytes.data(), 1, limit, file.get()));
  if (file && std::ferror(file.get()) == 0) return bytes;
  int const code = errno;
  throw std::system_error(code, std::generic_category(), concat("keel: cannot read '", path, "'"));
}

}  // namespace detail::deepspeed

/// Reads a config from its text. Messages call it `name`.
/// @throws std::invalid_argument for a syntax error, a limit passed, a bad or missing value, or a
/// setting that would change the mathematics and that keel does not have.
inline AnyDeepSpeedConfig parse_any_deepspeed(std::string_view text,
                                              DeepSpeedOptions const& options = {},
                                              std::string_view name = "the DeepSpeed config") {
  detail::check_at_least("the world size", options.world, 1);
  try {
    return detail::deepspeed::resolve(text, options);
  } catch (std::invalid_argument const& error) {
    // In place of "keel".
    detail::refuse(name, std::string_view(error.what()).substr(4));
  }
}

/// The same for a file.
/// @throws std::system_error if it cannot be read.
inline AnyDeepSpeedConfig read_any_deepspeed(std::string const& path,
                                             DeepSpeedOptions const& options = {}) {
  return parse_any_deepspeed(detail::deepspeed::read_start(path, detail::max_settings_bytes + 1),
                             options, detail::concat("'", path, "'"));
}

/// `parse_any_deepspeed` for a program that has neither LAMB nor Muon.
/// @throws std::invalid_argument for those too.
inline DeepSpeedConfig parse_deepspeed(std::string_view text, DeepSpeedOptions const& options = {},
                                       std::string_view name = "the DeepSpeed config") {
  return detail::deepspeed::narrow(parse_any_deepspeed(text, options, name), name);
}

/// The same for a file.
/// @throws std::system_error if it cannot be read.
inline DeepSpeedConfig read_deepspeed(std::string const& path,
                                      DeepSpeedOptions const& options = {}) {
  return detail::deepspeed::narrow(read_any_deepspeed(path, options),
                                   detail::concat("'", path, "'"));
}

}  // namespace keel
