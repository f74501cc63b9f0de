keel_require(Catch2)
if(catch2_SOURCE_DIR)
  list(APPEND CMAKE_MODULE_PATH "${catch2_SOURCE_DIR}/contrib")
endif()
include(Catch)

# The runner and the JSON reader are compiled once. Their own speed does not matter.
add_library(test_support STATIC support/main.cpp support/reference.cpp)
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PRIVATE KEEL_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_compile_features(test_support PUBLIC cxx_std_20)
keel_unoptimised(test_support)
target_link_libraries(test_support PUBLIC Catch2::Catch2 PRIVATE nlohmann_json::nlohmann_json keel_warnings)

# keel_suite(<name> <source>...) builds <name>_tests, and makes each of its cases a test. The tags
# [reference] and [large] become labels.
function(keel_suite name)
  keel_program(${name}_tests ${ARGN})
  target_link_libraries(${name}_tests PRIVATE test_support)
  set(device "")
  if(name MATCHES "^cuda")
    set(device "cuda")
    add_dependencies(gpu_programs ${name}_tests)
    keel_unoptimised(${name}_tests)  # The work is the device's.
  endif()
  foreach(tag IN ITEMS "" reference large)
    set(spec "[${tag}]")
    if(tag STREQUAL "")
      set(spec "~[reference]~[large]")
    endif()
    # One label, because discovery flattens lists. ctest matches labels as regular expressions.
    string(JOIN "-" label ${device} ${tag})
    if(label STREQUAL "")
      set(label cpu)
    endif()
    catch_discover_tests(${name}_tests TEST_SPEC "${spec}" TEST_PREFIX "${name}:"
      PROPERTIES SKIP_RETURN_CODE 4 LABELS ${label})
  endforeach()
endfunction()

# These serve both back ends: see support/backend.hpp.
set(ops_cases ops/cast_test.cpp ops/accumulate_test.cpp ops/grad_stats_test.cpp ops/update_test.cpp
  ops/state_test.cpp ops/alignment_test.cpp ops/int8_update_test.cpp)
set(layer_cases
  ops/softmax_test.cpp ops/norm_test.cpp ops/cross_entropy_test.cpp ops/layer_bits_test.cpp)
set(train_cases
  train/step/reference_test.cpp train/step/skip_test.cpp train/step/scale_test.cpp train/step/tensors_test.cpp
  train/step/rate_test.cpp train/step/memory_test.cpp train/step/own_policy_test.cpp train/step/large_test.cpp
  train/step/diagnosis_test.cpp train/step/probes_test.cpp train/step/groups_test.cpp
  train/step/int8_test.cpp train/step/fp8_weights_test.cpp train/step/delayed_scale_test.cpp
  train/recovery/optimizer_test.cpp policy/history_test.cpp)

keel_unity(kernel_files kernel.cpp ${ops_cases} core/float16_test.cpp core/exact_sum_test.cpp
  math/elementary_test.cpp cpu/isa_test.cpp)
keel_suite(kernel ${kernel_files})

keel_unity(train_files train.cpp ${train_cases} core/parameters_test.cpp policy/settings_test.cpp
  policy/schedule_test.cpp policy/peer_scales_test.cpp policy/headroom_test.cpp
  policy/guards_test.cpp policy/optional_members_test.cpp io/step_log_test.cpp)
keel_suite(train ${train_files})
# The kernels are held to account above, and this halves the build.
keel_unoptimised(train_tests)

set(engine_cases
  train/sharding/same_bits_test.cpp train/engine/accumulation_test.cpp train/engine/verdict_test.cpp
  train/sharding/borrowed_test.cpp train/engine/pass_test.cpp train/engine/start_test.cpp train/step/communicator_test.cpp
  train/engine/blame_test.cpp train/recovery/engine_test.cpp train/engine/cross_check_test.cpp
  train/engine/failure_test.cpp train/engine/per_tensor_test.cpp train/state/run_state_test.cpp io/deepspeed/dispatch_test.cpp
  train/engine/low_precision_test.cpp train/engine/local_steps_test.cpp)

include(io/checkpoint.cmake)

keel_unity(engine_files engine.cpp ${engine_cases} train/sharding/memory_test.cpp train/sharding/layout_test.cpp
  policy/plan_test.cpp comm/launcher_test.cpp comm/rendezvous_test.cpp ${checkpoint_cases})
keel_suite(engine ${engine_files})
target_link_libraries(engine_tests PRIVATE checkpoint_test_support)
keel_unoptimised(engine_tests)

if(TARGET keel::mpi)
  keel_program(mpi_tests comm/mpi_test.cpp)
  target_link_libraries(mpi_tests PRIVATE test_support keel::mpi)
  keel_unoptimised(mpi_tests)
  add_test(NAME "mpi:collectives" COMMAND ${KEEL_MPIRUN} 3 $<TARGET_FILE:mpi_tests> "[collectives]")
  add_test(NAME "mpi:a frozen rank" COMMAND ${KEEL_MPIRUN} 3 $<TARGET_FILE:mpi_tests> "[frozen]")
  add_test(NAME "mpi:past 2^31 bytes" COMMAND ${KEEL_MPIRUN} 2 $<TARGET_FILE:mpi_tests> "[large]")
  set_tests_properties("mpi:a frozen rank" PROPERTIES TIMEOUT 120
    PASS_REGULAR_EXPRESSION "failed on rank [02]: no answer within 3 s")
  set_tests_properties("mpi:past 2^31 bytes" PROPERTIES LABELS large)
endif()

keel_unity(fast_math_files fast_math.cpp train/step/fast_math_test.cpp ops/cast_fast_math_test.cpp)
keel_suite(fast_math ${fast_math_files})
target_compile_options(fast_math_tests PRIVATE -ffast-math)
target_link_options(fast_math_tests PRIVATE -ffast-math)

if(TARGET keel::cuda)
  # One file, because nvcc parses the headers three times for each.
  keel_unity(cuda_files device.cu ${ops_cases} ${train_cases} ${layer_cases}
    cuda/graph_test.cu cuda/partition_test.cu cuda/pointer_test.cu cuda/layer_traffic_test.cu
    ops/quantize_test.cpp cuda/cast_device_test.cu)
  keel_suite(cuda ${cuda_files})

  keel_unity(cuda_fast_math_files fast_math.cu train/step/fast_math_test.cpp cuda/same_bits_test.cu
    cuda/arithmetic_test.cu ops/cast_fast_math_test.cpp)
  keel_suite(cuda_fast_math ${cuda_fast_math_files})
  # It holds the device against the CPU's kernels as users build them.
  target_compile_options(cuda_fast_math_tests PRIVATE --use_fast_math -Xcompiler=-O1)

  keel_program(step_traffic cuda/step_traffic.cu)
  keel_unoptimised(step_traffic)
  foreach(kernels IN ITEMS step layers casts)
    add_test(NAME "kernels: registers and spills of the ${kernels}"
      COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/cuda/check_kernels.py" ${kernels} "${CMAKE_CUDA_COMPILER}")
  endforeach()
endif()

if(TARGET keel::nccl)
  keel_unity(cuda_engine_files engine.cu ${engine_cases} ${cuda_checkpoint_cases} cuda/engine_graph_test.cu)
  keel_suite(cuda_engine ${cuda_engine_files})
  target_link_libraries(cuda_engine_tests PRIVATE keel::nccl checkpoint_test_support)

  keel_suite(cuda_nccl comm/nccl_test.cu)
  target_link_libraries(cuda_nccl_tests PRIVATE keel::nccl)

  keel_program(engine_rank cuda/engine_rank.cu)
  target_link_libraries(engine_rank PRIVATE keel::nccl)
  keel_program(lost_peer cuda/lost_peer.cu)
  target_link_libraries(lost_peer PRIVATE keel::nccl)
  keel_unoptimised(engine_rank lost_peer)
endif()

set(rule_cases train/rules/lamb_test.cpp train/rules/muon_test.cpp train/rules/average_test.cpp
  train/rules/narrow_test.cpp train/rules/sharded_test.cpp train/rules/local_and_graph_test.cpp)
if(TARGET keel::muon)
  keel_unity(rule_files rule.cpp ${rule_cases} io/deepspeed/formula_test.cpp)
  keel_suite(rule ${rule_files})
  target_link_libraries(rule_tests PRIVATE keel::muon keel::checkpoint keel::deepspeed)
  keel_unoptimised(rule_tests)
endif()
if(TARGET keel::cuda_muon AND TARGET keel::nccl)
  keel_unity(cuda_rule_files rule.cu ${rule_cases} train/rules/device_test.cu)
  keel_suite(cuda_rule ${cuda_rule_files})
  target_link_libraries(cuda_rule_tests PRIVATE keel::cuda_muon keel::nccl keel::checkpoint)
endif()

keel_unity(layer_files layer.cpp ${layer_cases})
keel_suite(layer ${layer_files})

keel_unity(cast_files cast.cpp ops/quantize_test.cpp ops/format_audit_test.cpp
  core/small_float_test.cpp)
keel_suite(cast ${cast_files})

keel_suite(safetensors io/safetensors/safetensors_test.cpp)
target_link_libraries(safetensors_tests PRIVATE keel::safetensors)
keel_unoptimised(safetensors_tests)

include(io/deepspeed.cmake)
include(interop/libtorch.cmake)
include(headers.cmake)
include(released.cmake)
add_subdirectory(compile_fail)
