# How keel's own tests, examples and benchmarks are built. None of this reaches a user's targets.

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

add_library(keel_warnings INTERFACE)
target_compile_options(keel_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Wconversion>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(KEEL_WERROR)
  target_compile_options(keel_warnings INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xcompiler=-Werror>")
endif()

# keel_program(<name> <source>...)
function(keel_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE keel::keel keel_warnings)
  if(ARGN MATCHES "\\.cu(;|$)")
    target_link_libraries(${name} PRIVATE keel::cuda CUDA::cudart)
  endif()
endfunction()

# keel_unoptimised(<target>...) is for programs whose host code need not be fast. It halves their build.
# nvcc's own -O2 would win over it, which is why the presets hand that to the host compiler.
function(keel_unoptimised)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE "$<IF:$<COMPILE_LANGUAGE:CUDA>,-Xcompiler=-O0,-O0>")
  endforeach()
endfunction()

# keel_unity(<variable> <file name> <source>...) writes one file that includes the sources, and adds
# it to the list in <variable>. Kernels are then compiled once for all of them, and a .cu name has
# nvcc compile sources that serve both back ends.
function(keel_unity variable name)
  set(text "")
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source)
    string(APPEND text "#include \"${source}\"  // NOLINT(bugprone-suspicious-include)\n")
  endforeach()
  file(CONFIGURE OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/${name}" CONTENT "${text}" @ONLY)
  set(${variable} ${${variable}} "${CMAKE_CURRENT_BINARY_DIR}/${name}" PARENT_SCOPE)
endfunction()

# keel_needs_gpu(<test>...): exit status 77 means that there is no device.
function(keel_needs_gpu)
  set_tests_properties(${ARGN} PROPERTIES SKIP_RETURN_CODE 77)
  set_property(TEST ${ARGN} APPEND PROPERTY LABELS cuda)
endfunction()

if(TARGET keel::cuda)
  add_custom_target(gpu_programs)  # What scripts/gpu-check runs.
endif()

# Followed by the number of ranks and a program.
set(KEEL_MPIRUN "${PROJECT_SOURCE_DIR}/scripts/lib/mpirun.sh")
