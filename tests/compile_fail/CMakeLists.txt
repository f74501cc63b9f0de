# Each case is misuse that must fail to compile with a message that says what to change. With no case
# chosen the same files are built as usual, which shows that only the misuse is at fault.

function(keel_must_not_compile source case message)
  string(TOLOWER "${case}" name)
  if(source MATCHES "\\.cu$")
    set(command "${CMAKE_CUDA_COMPILER}" -ptx -o "${name}.ptx")
  else()
    set(command "${CMAKE_CXX_COMPILER}" -fsyntax-only)
  endif()
  add_test(NAME "compile_fail: ${name}" COMMAND ${command} -std=c++20 -D${case}
    "-I${PROJECT_SOURCE_DIR}/include" "${CMAKE_CURRENT_SOURCE_DIR}/${source}")
  set_tests_properties("compile_fail: ${name}" PROPERTIES
    PASS_REGULAR_EXPRESSION "error[^\n]*${message}" LABELS compile_fail)
endfunction()

add_library(compile_fail_baseline OBJECT policies.cpp)
target_link_libraries(compile_fail_baseline PRIVATE keel::keel keel_warnings)
target_compile_options(compile_fail_baseline PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)

keel_must_not_compile(policies.cpp TWO_RULES "two update rules")
keel_must_not_compile(policies.cpp TWO_SCALES "two scale policies")
keel_must_not_compile(policies.cpp TWO_DETECTORS "two overflow detectors")
keel_must_not_compile(policies.cpp TWO_CLIPS "two clip policies")
keel_must_not_compile(policies.cpp TWO_SCHEDULES "two schedules")
keel_must_not_compile(policies.cpp NO_POLICY "this type is no policy")
keel_must_not_compile(policies.cpp INCOMPLETE_POLICY "this type is no policy")
keel_must_not_compile(policies.cpp POLICY_NOT_IN_TYPE "not one that the optimizer's type names")
keel_must_not_compile(policies.cpp RECOVERY_NOT_IN_TYPE "not one that the type names")
keel_must_not_compile(policies.cpp GROUP_OF_OTHER_RULE "optimizer's own update rule")
keel_must_not_compile(policies.cpp SHARDED_OPTIMIZER "Use keel::Engine")
keel_must_not_compile(policies.cpp TWO_STRATEGIES "two sharding strategies")

if(TARGET keel::cuda)
  target_sources(compile_fail_baseline PRIVATE host_only.cu)
  target_link_libraries(compile_fail_baseline PRIVATE keel::cuda)
  keel_must_not_compile(host_only.cu HOST_ONLY_RULE "__host__ function[^\n]*this_rule_needs_KEEL_HD")
  keel_must_not_compile(host_only.cu HOST_ONLY_CLIP "__host__ function[^\n]*this_policy_needs_KEEL_HD")
  keel_must_not_compile(host_only.cu HOST_ONLY_DETECTOR "__host__ function[^\n]*this_detector_needs_KEEL_HD")
endif()
