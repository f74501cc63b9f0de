# Each file must fail to compile with every one of its messages, which say what to change. Without
# MISUSE the C++ files are built as usual, which shows that only the misuse is at fault.

function(keel_must_not_compile source)
  if(source MATCHES "\\.cu$")
    set(command "${CMAKE_CUDA_COMPILER}" -ptx -o misuse.ptx)
  else()
    set(command "${CMAKE_CXX_COMPILER}" -fsyntax-only)
  endif()
  list(APPEND command -std=c++20 -DMISUSE "-I${PROJECT_SOURCE_DIR}/include" "${CMAKE_CURRENT_SOURCE_DIR}/${source}")
  add_test(NAME "compile_fail: ${source}" COMMAND "${CMAKE_COMMAND}" "-DCOMMAND=${command}"
    "-DMESSAGES=${ARGN}" -P "${CMAKE_CURRENT_SOURCE_DIR}/expect.cmake")
  set_tests_properties("compile_fail: ${source}" PROPERTIES LABELS compile_fail)
endfunction()

add_library(compile_fail_baseline OBJECT policies.cpp near_miss.cpp)
target_link_libraries(compile_fail_baseline PRIVATE keel::keel keel_warnings)
keel_unoptimised(compile_fail_baseline)

keel_must_not_compile(policies.cpp
  "two update rules" "two scale policies" "two overflow detectors" "two clip policies"
  "two schedules" "two sharding strategies" "this type is no policy" "CheckKind<double>"
  "not one that the optimizer's type names"
  "not one that the type names" "this Group's rule is not one" "Use keel::Engine"
  "needs bf16 weights" "unsigned second_moments")

keel_must_not_compile(near_miss.cpp "errors: 13"
  "nearly an UpdateRule.*static void apply" "nearly a StatePolicy.*store_slot"
  "nearly a ScalePolicy.*lacks `void observe" "nearly an OverflowDetector.*`inspect` is not const"
  "nearly a ClipPolicy.*`clip_factor` is not const" "nearly a Schedule.*not trivially copyable"
  "nearly a BatchSizePolicy.*Dataset data" "nearly a ShardingStrategy.*digest_every"
  "nearly a RecoveryPolicy.*`respond` is not const" "`validate` must take no argument"
  "takes its weight by value" "nearly an UpdateRule.*`prepare` is not const"
  "nearly an OverflowDetector.*`start` is not const")

if(TARGET keel::cuda)
  set(error "error.*__host__ function.*")
  keel_must_not_compile(host_only.cu "${error}this_rule_needs_KEEL_HD"
    "${error}this_policy_needs_KEEL_HD" "${error}this_detector_needs_KEEL_HD"
    "${error}this_state_policy_needs_KEEL_HD")
endif()
