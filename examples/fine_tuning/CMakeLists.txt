if(NOT TARGET keel::checkpoint)
  return()
endif()

keel_program(fine_tuning main.cpp)
target_link_libraries(fine_tuning PRIVATE keel::checkpoint)
keel_unoptimised(fine_tuning)

if(KEEL_BUILD_TESTS)
  add_test(NAME "example: fine_tuning" COMMAND sh -c
    "folder=$(mktemp -d) && trap 'rm -r $folder' EXIT && '$<TARGET_FILE:fine_tuning>' $folder")
endif()
