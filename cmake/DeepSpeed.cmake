# Defines keel::deepspeed if nlohmann/json is there. Safetensors.cmake has looked for it.

if(TARGET nlohmann_json::nlohmann_json)
  add_library(keel_deepspeed INTERFACE)
  add_library(keel::deepspeed ALIAS keel_deepspeed)
  target_link_libraries(keel_deepspeed INTERFACE keel::keel nlohmann_json::nlohmann_json)
endif()
