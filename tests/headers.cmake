# Compiles each header alone, and links the objects together. Every header is in at least two of
# them, so a definition that is not inline fails to link.

set(root "${PROJECT_SOURCE_DIR}/include")
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${root}" "${root}/*.hpp" "${root}/*.cuh")
if(NOT TARGET keel::cuda)
  list(FILTER headers EXCLUDE REGEX "\\.cuh$")
endif()
set(optional "")
foreach(library IN ITEMS mpi nccl)
  if(TARGET keel::${library})
    list(APPEND optional keel::${library})
  else()
    list(FILTER headers EXCLUDE REGEX "/${library}[^/]*$")
  endif()
endforeach()

# Each file that parses JSON takes seconds, so these parts are compiled only inside their headers.
list(FILTER headers EXCLUDE REGEX "/io/(checkpoint_.*|json_file|safetensors_(layout|set)|saturation)\\.hpp")

set(header_files "")
foreach(header IN LISTS headers)
  string(REGEX REPLACE "\\.hpp$" ".cpp" file "headers/${header}")
  string(REGEX REPLACE "\\.cuh$" ".cu" file "${file}")
  keel_unity(header_files "${file}" "${root}/${header}")
endforeach()

# These are in no umbrella header, so they get their second file here.
set(outside ${headers})
list(FILTER outside INCLUDE REGEX "/(comm|io)/")
list(TRANSFORM outside PREPEND "${root}/")
if(TARGET keel::cuda)
  keel_unity(header_files headers/outside.cu "${root}/keel/keel.cuh" ${outside})
else()
  keel_unity(header_files headers/outside.cpp ${outside})
endif()

file(CONFIGURE OUTPUT headers/main.cpp CONTENT
  "#include <keel/keel.hpp>\nint main() { return keel::is_supported(keel::select_isa()) ? 0 : 1; }\n")
keel_program(headers_link "${CMAKE_CURRENT_BINARY_DIR}/headers/main.cpp" ${header_files})
target_link_libraries(headers_link PRIVATE keel::checkpoint ${optional})
target_compile_options(headers_link PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
add_test(NAME "headers: each compiles alone and all link together" COMMAND headers_link)
