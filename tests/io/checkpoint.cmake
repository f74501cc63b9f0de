# The checkpoint cases join the engine's suite, whose types they share. So they add little to build.
set(both_back_ends io/checkpoint/rules_test.cpp io/checkpoint/own_policies_test.cpp
  io/checkpoint/changed_model_test.cpp policy/engine_history_test.cpp io/checkpoint/background_test.cpp)
set(checkpoint_cases
  io/checkpoint/resume_test.cpp io/checkpoint/damage_test.cpp io/checkpoint/keep_test.cpp
  io/checkpoint/crash_test.cpp io/checkpoint/format_test.cpp io/checkpoint/weights_test.cpp
  io/checkpoint/cut_test.cpp io/checkpoint/shared_folder_test.cpp io/checkpoint/quantized_test.cpp
  io/checkpoint/staging_test.cpp
  ${both_back_ends})
set(cuda_checkpoint_cases io/checkpoint/format_test.cpp io/checkpoint/cuda_test.cu ${both_back_ends})

add_library(checkpoint_test_support INTERFACE)
target_link_libraries(checkpoint_test_support INTERFACE keel::checkpoint)
target_compile_definitions(checkpoint_test_support
  INTERFACE KEEL_CHECKPOINT_V1="${CMAKE_CURRENT_SOURCE_DIR}/data/checkpoint-v1"
  KEEL_CHECKPOINT_V2="${CMAKE_CURRENT_SOURCE_DIR}/data/checkpoint-v2")

if(KEEL_FUZZ)
  keel_program(checkpoint_fuzz fuzz/checkpoint_fuzz.cpp)
  target_link_libraries(checkpoint_fuzz PRIVATE keel::checkpoint)
  target_compile_options(checkpoint_fuzz PRIVATE -fsanitize=fuzzer)
  target_link_options(checkpoint_fuzz PRIVATE -fsanitize=fuzzer)

  set(v1 "${CMAKE_CURRENT_SOURCE_DIR}/data/checkpoint-v1")
  set(safetensors_seeds "${v1}/rank-00000-of-00002.safetensors,${v1}/rank-00001-of-00002.safetensors")
  set(manifest_seeds "${v1}/manifest.json,${v1}/../checkpoint-v2/manifest.json")
  set(index_seeds "${CMAKE_CURRENT_SOURCE_DIR}/fuzz/model.safetensors.index.json")
  foreach(reader IN ITEMS safetensors index manifest)
    add_test(NAME "fuzz:${reader}" COMMAND checkpoint_fuzz --reader=${reader} -seed=1 -runs=2000
      "-seed_inputs=${${reader}_seeds}")
  endforeach()
endif()
