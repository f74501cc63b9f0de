# Programs from the last release, which must keep building. Never edit them: the suffix keeps
# formatters away.

set(released "${CMAKE_CURRENT_SOURCE_DIR}/data/released")
keel_unity(released_policies released_policies.cpp "${released}/own_policies.cpp.txt")
keel_program(released_policies ${released_policies})
keel_unoptimised(released_policies)
add_test(NAME "released: the own-policy example" COMMAND released_policies)

if(TARGET keel::mpi)
  keel_unity(released_snippets released_snippets.cpp "${released}/snippets.cpp.txt")
  add_library(released_snippets OBJECT ${released_snippets})
  target_link_libraries(released_snippets PRIVATE keel::mpi keel::checkpoint keel::deepspeed keel_warnings)
  keel_unoptimised(released_snippets)
endif()
