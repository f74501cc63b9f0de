# What keel's own programs need: from the system, else from .deps/, else from a pinned download.

include(FetchContent)

list(APPEND CMAKE_PREFIX_PATH "${PROJECT_SOURCE_DIR}/.deps/usr")

# Sets keel_archive and keel_hash. An OPTIONAL package that cannot be downloaded has no archive.
function(keel_find_archive package)
  file(STRINGS "${PROJECT_SOURCE_DIR}/cmake/pins.txt" pin REGEX "^${package} ")
  separate_arguments(pin)
  list(GET pin 1 hash)
  list(GET pin 2 archive)
  if(EXISTS "${PROJECT_SOURCE_DIR}/.deps/${package}.tar.gz")
    set(archive "${PROJECT_SOURCE_DIR}/.deps/${package}.tar.gz")
  elseif(ARGN STREQUAL OPTIONAL)
    file(DOWNLOAD "${archive}" "${PROJECT_BINARY_DIR}/${package}.tar.gz" STATUS status TIMEOUT 30)
    if(NOT status MATCHES "^0;")
      message(WARNING "keel: going on without ${package}, which is neither installed nor at ${archive}")
      return()
    endif()
    set(archive "${PROJECT_BINARY_DIR}/${package}.tar.gz")
  endif()
  set(keel_archive "${archive}" PARENT_SCOPE)
  set(keel_hash "${hash}" PARENT_SCOPE)
endfunction()

# keel_require(<package> [OPTIONAL]) is a macro, so that the package's variables reach the caller.
macro(keel_require package)
  find_package(${package} CONFIG QUIET)
  set(keel_archive "")
  if(NOT ${package}_FOUND)
    keel_find_archive(${package} ${ARGN})
  endif()
  if(keel_archive)
    message(STATUS "keel: ${package} is not installed, so it comes from ${keel_archive}")
    set(BENCHMARK_ENABLE_TESTING OFF CACHE BOOL "")
    set(BENCHMARK_ENABLE_WERROR OFF CACHE BOOL "")
    if(NOT DEFINED CMAKE_POLICY_VERSION_MINIMUM)
      set(CMAKE_POLICY_VERSION_MINIMUM 3.5)  # CMake 4 refuses packages that ask for less.
    endif()
    # SYSTEM comes first, because CMake 3.25 would take it as part of the argument before it.
    FetchContent_Declare(${package} SYSTEM URL "${keel_archive}" URL_HASH SHA256=${keel_hash})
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
