if(NOT TARGET keel::mpi)
  return()
endif()

keel_program(tutorial main.cpp)
target_link_libraries(tutorial PRIVATE keel::mpi keel::checkpoint)
keel_unoptimised(tutorial)

find_package(Python3 COMPONENTS Interpreter QUIET)
if(KEEL_BUILD_TESTS AND Python3_FOUND)
  add_test(NAME "example: the tutorial resumes on four ranks" COMMAND Python3::Interpreter
    "${PROJECT_SOURCE_DIR}/tests/examples/tutorial_test.py" $<TARGET_FILE:tutorial>)
endif()
