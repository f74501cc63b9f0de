# Joins every C++ source into a few files under lint/, for scripts/lint. clang-tidy spends most of its
# time on the headers that sources share, so this is several times faster. Nothing builds them.

if(NOT TARGET gpt OR NOT TARGET keel::mpi)
  return()
endif()

# A program goes in a namespace of its own, after all that it includes, so that its names clash with none.
function(keel_lint_file name)
  set(headers "")
  set(bodies "")
  set(number 0)
  foreach(source IN LISTS ARGN)
    set(line "#include \"${source}\"  // NOLINT(bugprone-suspicious-include)\n")
    file(STRINGS "${source}" entry REGEX "^int main|LLVMFuzzerTestOneInput")
    if(NOT entry)
      string(APPEND headers "${line}")
      continue()
    endif()
    file(STRINGS "${source}" includes REGEX "^#include ")
    list(FILTER includes EXCLUDE REGEX "\\.cuh>")
    cmake_path(GET source PARENT_PATH folder)
    foreach(include IN LISTS includes)
      string(REGEX REPLACE "#include .(.*)." "${folder}/\\1" beside "${include}")
      if(EXISTS "${beside}")
        set(include "#include \"${beside}\"")
      endif()
      string(APPEND headers "${include}\n")
    endforeach()
    math(EXPR number "${number} + 1")
    string(APPEND bodies "#define LLVMFuzzerTestOneInput fuzz${number}\n"
      "namespace program${number} {\n${line}}\n#undef LLVMFuzzerTestOneInput\n")
  endforeach()
  file(CONFIGURE OUTPUT "lint/${name}.cpp" CONTENT "${headers}${bodies}" @ONLY)
  target_sources(lint_files PRIVATE "${PROJECT_BINARY_DIR}/lint/${name}.cpp")
endfunction()

add_library(lint_files OBJECT EXCLUDE_FROM_ALL)
target_link_libraries(lint_files PRIVATE keel::mpi keel::deepspeed keel_warnings test_support
  checkpoint_test_support benchmark::benchmark CLI11::CLI11)
target_include_directories(lint_files PRIVATE bench examples/cases)
target_include_directories(lint_files SYSTEM PRIVATE "${KEEL_OPENBLAS_INCLUDE_DIR}")
target_compile_definitions(lint_files PRIVATE GPT_MPI KEEL_TEST_DATA="" KEEL_ARCHIVE_V1="")

file(GLOB_RECURSE tests CONFIGURE_DEPENDS tests/*.cpp)
file(GLOB_RECURSE programs CONFIGURE_DEPENDS examples/*.cpp bench/*.cpp tests/study/*.cpp
  tests/fuzz/*.cpp tests/package/*.cpp)
file(GLOB with_torch tests/interop/*.cpp bench/interop/*.cpp examples/libtorch/*.cpp)
if(TARGET keel::libtorch)
  target_link_libraries(lint_files PRIVATE keel::libtorch)
  keel_lint_file(libtorch ${with_torch})
endif()
list(REMOVE_ITEM programs ${with_torch})
set(runner "${PROJECT_SOURCE_DIR}/tests/support/main.cpp")  # It must come before Catch2's header.
list(REMOVE_ITEM tests ${programs} ${with_torch} ${runner})
# For each string that CLI11 takes by value, one check searches the whole file, so that file is kept short.
set(flags "${PROJECT_SOURCE_DIR}/examples/common/flags.cpp")
list(REMOVE_ITEM programs ${flags})
keel_lint_file(flags ${flags})
keel_lint_file(tests ${tests})
keel_lint_file(programs ${programs})
keel_unity(runner_file lint/main.cpp ${runner})
target_sources(lint_files PRIVATE ${runner_file})
