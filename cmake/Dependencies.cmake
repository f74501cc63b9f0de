# What keel's own programs need: from the system, else from .deps/, else from a pinned download.

include(FetchContent)

list(APPEND CMAKE_PREFIX_PATH "${PROJECT_SOURCE_DIR}/.deps/usr")

# A macro, so that the package's variables reach the caller.
macro(keel_require package)
  find_package(${package} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    file(STRINGS "${PROJECT_SOURCE_DIR}/cmake/pins.txt" keel_pin REGEX "^${package} ")
    separate_arguments(keel_pin)
    list(GET keel_pin 1 keel_hash)
    list(GET keel_pin 2 keel_url)
    if(EXISTS "${PROJECT_SOURCE_DIR}/.deps/${package}.tar.gz")
      set(keel_url "${PROJECT_SOURCE_DIR}/.deps/${package}.tar.gz")
    endif()
    message(STATUS "keel: ${package} is not installed, so it comes from ${keel_url}")
    set(BENCHMARK_ENABLE_TESTING OFF CACHE BOOL "")
    set(BENCHMARK_ENABLE_WERROR OFF CACHE BOOL "")
    if(NOT DEFINED CMAKE_POLICY_VERSION_MINIMUM)
      set(CMAKE_POLICY_VERSION_MINIMUM 3.5)  # CMake 4 refuses packages that ask for less.
    endif()
    # SYSTEM comes first, because CMake 3.25 would take it as part of the argument before it.
    FetchContent_Declare(${package} SYSTEM URL "${keel_url}" URL_HASH SHA256=${keel_hash})
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()

if(KEEL_BUILD_EXAMPLES AND NOT TARGET CLI11::CLI11)
  keel_require(CLI11)
endif()

if(KEEL_BUILD_TESTS OR KEEL_BUILD_EXAMPLES)
  if(NOT TARGET nlohmann_json::nlohmann_json)
    keel_require(nlohmann_json)
  endif()
  # Most distributions ship xxHash's header with no CMake package.
  find_path(KEEL_XXHASH_INCLUDE_DIR xxhash.h)
  if(NOT KEEL_XXHASH_INCLUDE_DIR)
    keel_require(xxHash)
    set(KEEL_XXHASH_INCLUDE_DIR "${xxhash_SOURCE_DIR}")
    if(TARGET xxHash::xxhash)
      get_target_property(KEEL_XXHASH_INCLUDE_DIR xxHash::xxhash INTERFACE_INCLUDE_DIRECTORIES)
    endif()
  endif()
endif()
