# Defines keel::checkpoint if there is keel::safetensors, and xxHash's header is found. Most
# distributions ship no CMake package for it.

find_path(KEEL_XXHASH_INCLUDE_DIR xxhash.h)
set(keel_xxhash "${KEEL_XXHASH_INCLUDE_DIR}")
if(NOT keel_xxhash AND COMMAND keel_require AND (KEEL_BUILD_TESTS OR KEEL_BUILD_EXAMPLES))
  keel_require(xxHash)
  set(keel_xxhash "${xxhash_SOURCE_DIR}")
  if(TARGET xxHash::xxhash)
    get_target_property(keel_xxhash xxHash::xxhash INTERFACE_INCLUDE_DIRECTORIES)
  endif()
endif()
if(keel_xxhash AND TARGET keel::safetensors)
  add_library(keel_checkpoint INTERFACE)
  add_library(keel::checkpoint ALIAS keel_checkpoint)
  target_include_directories(keel_checkpoint SYSTEM INTERFACE "${keel_xxhash}")
  target_link_libraries(keel_checkpoint INTERFACE keel::safetensors)
endif()
