# Compiles each header alone, and links the objects together. Every header is in at least two of
# them, so a definition that is not inline fails to link.

set(root "${PROJECT_SOURCE_DIR}/include")
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${root}" "${root}/*.hpp" "${root}/*.cuh")
if(NOT TARGET keel::cuda)
  list(FILTER headers EXCLUDE REGEX "\\.cuh$")
endif()
list(FILTER headers EXCLUDE REGEX "/interop/")  # See interop/libtorch.cmake.
set(optional "")
foreach(library IN ITEMS mpi nccl)
  if(TARGET keel::${library})
    list(APPEND optional keel::${library})
  else()
    list(FILTER headers EXCLUDE REGEX "/${library}[^/]*$")
  endif()
endforeach()
if(TARGET keel::muon)
  list(APPEND optional keel::muon)
else()
  list(FILTER headers EXCLUDE REGEX "keel/muon.hpp|/cblas_")
endif()
if(TARGET keel::cuda_muon)
  list(APPEND optional keel::cuda_muon)
else()
  list(FILTER headers EXCLUDE REGEX "keel/muon.cuh|/cublas_")
endif()

option(KEEL_QUICK_HEADERS "Check headers in chains, with other projects' precompiled" ON)

# A header is still alone after one that it includes anyway, so a chain of such needs only one file.
set(ends ${headers})
foreach(header IN LISTS headers)
  cmake_path(GET header EXTENSION extension)
  file(STRINGS "${root}/${header}" includes REGEX "^#include <keel/.*\\${extension}>")
  list(TRANSFORM includes REPLACE ".*<(.*)>.*" "\\1")
  foreach(included IN LISTS includes)
    if(KEEL_QUICK_HEADERS AND included IN_LIST ends)
      list(REMOVE_ITEM ends "${included}")
      set(before_${header} "${included}")
      break()
    endif()
  endforeach()
endforeach()

set(header_files "")
foreach(header IN LISTS ends)
  string(REGEX REPLACE "\\.hpp$" ".cpp" file "headers/${header}")
  string(REGEX REPLACE "\\.cuh$" ".cu" file "${file}")
  set(chain "")
  while(header)
    list(PREPEND chain "${root}/${header}")
    set(header "${before_${header}}")
  endwhile()
  keel_unity(header_files "${file}" ${chain})
endforeach()

# These are in no umbrella header, so they get their second file here.
set(outside ${headers})
list(FILTER outside INCLUDE REGEX "/(comm|io)/|keel/muon")
list(TRANSFORM outside PREPEND "${root}/")
set(cuda_outside ${outside})
list(FILTER outside INCLUDE REGEX "\\.hpp$")
list(FILTER cuda_outside INCLUDE REGEX "\\.cuh$")

# They also come after macros named min and max, as they would after windows.h. Other projects'
# headers come before those, because not all of them survive it.
foreach(header IN LISTS headers)
  file(STRINGS "${root}/${header}" includes REGEX "^#include <")
  list(FILTER includes EXCLUDE REGEX "<keel/|arm_neon|immintrin|cpuid")
  cmake_path(GET header EXTENSION extension)
  list(APPEND prologue${extension} ${includes})
endforeach()
list(REMOVE_DUPLICATES prologue.hpp)
list(REMOVE_DUPLICATES prologue.cuh)
list(JOIN prologue.hpp "\n" host_includes)
list(JOIN prologue.cuh "\n" cuda_includes)
set(macros "${CMAKE_CURRENT_BINARY_DIR}/headers/macros.hpp")
file(CONFIGURE OUTPUT "${macros}" @ONLY CONTENT [[
@host_includes@
#if defined(__CUDACC__)
@cuda_includes@
#endif
#define min(a, b) the_min_macro_was_expanded[
#define max(a, b) the_max_macro_was_expanded[
]])
keel_unity(header_files headers/outside.cpp "${macros}" "${root}/keel/keel.hpp" ${outside})
if(cuda_outside)
  keel_unity(header_files headers/outside.cu "${macros}" "${root}/keel/keel.cuh" ${cuda_outside})
endif()

file(CONFIGURE OUTPUT headers/main.cpp CONTENT
  "#include <keel/keel.hpp>
static_assert(KEEL_VERSION == ${PROJECT_VERSION_MAJOR} * 10000 + ${PROJECT_VERSION_MINOR} * 100 + ${PROJECT_VERSION_PATCH});
int main() { return keel::is_supported(keel::select_isa()) ? 0 : 1; }\n")
keel_program(headers_link "${CMAKE_CURRENT_BINARY_DIR}/headers/main.cpp" ${header_files})
target_link_libraries(headers_link PRIVATE keel::checkpoint ${optional})
keel_unoptimised(headers_link)

# Parsing these is most of the work. It also hides a standard header that one of keel's forgets, so
# `scripts/study headers` goes without.
if(KEEL_QUICK_HEADERS)
  set(outer algorithm charconv chrono filesystem functional map memory memory_resource optional ostream
    ranges span string thread variant vector nlohmann/json.hpp)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND outer immintrin.h)
  endif()
  list(TRANSFORM outer REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
  target_precompile_headers(headers_link PRIVATE ${outer})
endif()
add_test(NAME "headers: each compiles alone and all link together" COMMAND headers_link)
