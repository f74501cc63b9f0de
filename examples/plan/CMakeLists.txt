include(GNUInstallDirs)

keel_program(keel-plan main.cpp)
target_link_libraries(keel-plan PRIVATE example_flags keel::deepspeed)
keel_unoptimised(keel-plan)  # It has little to compute, and much to compile.
set_target_properties(keel-plan PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/..")
install(TARGETS keel-plan COMPONENT keel-plan OPTIONAL)

find_package(Python3 COMPONENTS Interpreter QUIET)
if(KEEL_BUILD_TESTS AND Python3_FOUND)
  add_test(NAME "example: keel-plan" COMMAND Python3::Interpreter
    "${PROJECT_SOURCE_DIR}/tests/io/deepspeed/plan_test.py" $<TARGET_FILE:keel-plan>)
endif()
