# Defines keel::safetensors if nlohmann/json is found, or has been added by now.

if(NOT TARGET nlohmann_json::nlohmann_json)
  find_package(nlohmann_json 3.8 CONFIG QUIET)
endif()
if(NOT TARGET nlohmann_json::nlohmann_json AND COMMAND keel_require
   AND (KEEL_BUILD_TESTS OR KEEL_BUILD_EXAMPLES))
  keel_require(nlohmann_json)
endif()
if(TARGET nlohmann_json::nlohmann_json)
  add_library(keel_safetensors INTERFACE)
  add_library(keel::safetensors ALIAS keel_safetensors)
  target_link_libraries(keel_safetensors INTERFACE keel::keel nlohmann_json::nlohmann_json)
endif()
