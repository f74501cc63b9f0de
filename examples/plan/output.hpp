#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstddef>
#include <iomanip>
#include <ostream>
#include <string>
#include <vector>

#include "plan.hpp"

namespace plan {

using Json = nlohmann::json;

/// A path or a flag may hold any bytes, and the output is UTF-8 all the same.
inline void print_json(std::ostream& out, Json const& value) {
  out << value.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
}

inline Json as_json(Plan const& plan) {
  keel::AnyDeepSpeedConfig const& config = plan.config;
  Json json;
  json["world_size"] = plan.world;
  json["global_batch"] = config.batch.samples;
  json["micro_batch"] = config.batch.micro;
  json["samples_per_rank"] = plan.shares;
  json["zero_stage"] = plan.unresolved("stage") ? Json() : Json(config.sharding.stage);
  json["unresolved"] = Json::array();
  for (keel::DeepSpeedSetting const& setting : config.settings) {
    json["settings"][setting.key] = Json::parse(setting.value);
    if (setting.origin == Origin::unresolved) json["unresolved"].push_back(setting.key);
  }
  json["memory"] = nullptr;
  if (plan.memory) {
    json["memory"]["device_bytes"] = plan.memory->device;
    json["memory"]["host_bytes"] = plan.memory->host;
    json["memory"]["note"] = plan.memory_note;
  } else {
    json["unresolved"].push_back("memory");
  }
  json["ignored"] = config.ignored;
  json["warnings"] = config.warnings;
  return json;
}

inline void print_settings(std::ostream& out, Plan const& plan) {
  out << "Settings\n";
  for (auto const& [key, value, origin] : plan.config.settings) {
    out << "  " << std::left << std::setw(44) << key
        << (origin == Origin::unresolved ? "unresolved" : value)
        << (origin == Origin::program   ? "  (flag)"
            : origin == Origin::implied ? "  (implied)"
                                        : "")
        << '\n';
  }
}

inline void print_shares(std::ostream& out, Plan const& plan) {
  out << "\nSamples an update: " << plan.config.batch.samples << ", in micro-batches of "
      << plan.config.batch.micro << '\n';
  for (auto first = plan.shares.begin(); first != plan.shares.end();) {
    auto const end = std::find_if(first, plan.shares.end(), [&](auto n) { return n != *first; });
    bool const several = end - first > 1;
    out << (several ? "  ranks " : "  rank ") << first - plan.shares.begin();
    if (several) out << " to " << end - plan.shares.begin() - 1;
    out << ": " << *first << (several ? " each\n" : "\n");
    first = end;
  }
}

inline void print_size(std::ostream& out, std::size_t bytes) {
  bool const large = bytes >= 1'000'000'000;
  out << std::fixed << std::setprecision(1) << static_cast<double>(bytes) / (large ? 1e9 : 1e6)
      << (large ? " GB" : " MB");
}

inline void print_list(std::ostream& out, char const* title,
                       std::vector<std::string> const& lines) {
  if (!lines.empty()) out << '\n' << title << '\n';
  for (std::string const& line : lines) out << "  " << line << '\n';
}

inline void print_text(std::ostream& out, Plan const& plan) {
  print_settings(out, plan);
  print_shares(out, plan);
  out << "\nMemory a rank: ";
  if (plan.memory) {
    print_size(out, plan.memory->device);
    out << " on the device, ";
    print_size(out, plan.memory->host);
    out << " on the host";
  } else {
    out << "unresolved";
  }
  out << "\n  " << plan.memory_note << '\n';
  print_list(out, "No effect here", plan.config.ignored);
  print_list(out, "Warnings", plan.config.warnings);
}

}  // namespace plan
