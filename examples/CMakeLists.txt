add_library(example_flags STATIC common/flags.cpp)
target_link_libraries(example_flags PRIVATE keel::keel keel_warnings CLI11::CLI11)
keel_unoptimised(example_flags)

keel_program(first_step first_step.cpp)
keel_unoptimised(first_step)
keel_program(byte_lm byte_lm/main.cpp)
if(TARGET keel::cuda)
  keel_program(byte_lm_cuda byte_lm/main.cu)
  keel_unoptimised(byte_lm_cuda)
  add_dependencies(gpu_programs byte_lm_cuda)
endif()

if(TARGET keel::mpi)
  keel_program(sharded_lm sharded_lm/main.cpp)
  target_link_libraries(sharded_lm PRIVATE example_flags keel::mpi)
  target_compile_options(sharded_lm PRIVATE -Og)
endif()
if(TARGET keel::mpi AND TARGET keel::nccl)
  keel_program(sharded_lm_cuda sharded_lm/main.cu)
  target_link_libraries(sharded_lm_cuda PRIVATE example_flags keel::mpi keel::nccl)
  keel_unoptimised(sharded_lm_cuda)
  add_dependencies(gpu_programs sharded_lm_cuda)
endif()

add_subdirectory(drop_in)
add_subdirectory(libtorch)
add_subdirectory(cases)
add_subdirectory(gpt)
add_subdirectory(plan)
add_subdirectory(manual)
add_subdirectory(tutorial)
add_subdirectory(fine_tuning)

if(NOT KEEL_BUILD_TESTS)
  return()
endif()

add_test(NAME "example: first_step" COMMAND first_step)

# The trainers exit with an error unless the loss falls.
set(text "${PROJECT_SOURCE_DIR}/tests/data/english.txt")
add_test(NAME "example: byte_lm learns" COMMAND byte_lm "${text}" 40 32)
add_test(NAME "example: byte_lm names a missing file" COMMAND byte_lm no-such-file.txt)
set_tests_properties("example: byte_lm names a missing file" PROPERTIES
  PASS_REGULAR_EXPRESSION "cannot read 'no-such-file.txt'")
if(TARGET keel::cuda)
  add_test(NAME "example: byte_lm_cuda learns" COMMAND byte_lm_cuda "${text}" 20 8)
  keel_needs_gpu("example: byte_lm_cuda learns")
endif()

set(same_digest "${PROJECT_SOURCE_DIR}/scripts/lib/same-digest.sh")
if(TARGET sharded_lm)
  add_test(NAME "example: sharded_lm gives one digest" COMMAND "${same_digest}"
    $<TARGET_FILE:sharded_lm> "${text}" "--steps 4 --global-batch 13" "1 --zero 0" "3 --zero 3")
endif()
if(TARGET sharded_lm_cuda)
  add_test(NAME "example: sharded_lm_cuda gives one digest" COMMAND "${same_digest}"
    $<TARGET_FILE:sharded_lm_cuda> "${text}" "--steps 2 --global-batch 13 --precision bf16"
    "1 --zero 0" "3 --zero 3 --offload")
  keel_needs_gpu("example: sharded_lm_cuda gives one digest")
endif()
