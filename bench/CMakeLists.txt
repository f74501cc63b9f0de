# scripts/bench and scripts/gpu-check build these by name, and scripts/lint parses them.
set_property(DIRECTORY PROPERTY EXCLUDE_FROM_ALL ON)

keel_program(cpu_bench cpu/step_bench.cpp)
target_link_libraries(cpu_bench PRIVATE benchmark::benchmark)
target_include_directories(cpu_bench PRIVATE .)

if(TARGET keel::mpi)
  keel_program(engine_bench cpu/engine_bench.cpp)
  target_link_libraries(engine_bench PRIVATE benchmark::benchmark keel::mpi)
  target_include_directories(engine_bench PRIVATE .)
endif()

if(TARGET keel::cuda)
  keel_program(cuda_bench cuda/step_bench.cu)
  target_link_libraries(cuda_bench PRIVATE benchmark::benchmark)
  target_include_directories(cuda_bench PRIVATE .)
  add_dependencies(gpu_programs cuda_bench)
  # No linter can parse it, so it is built.
  set_target_properties(cuda_bench PROPERTIES EXCLUDE_FROM_ALL OFF)
endif()

keel_program(cpu_layer_bench cpu/layer_bench.cpp)
target_link_libraries(cpu_layer_bench PRIVATE benchmark::benchmark)
target_include_directories(cpu_layer_bench PRIVATE .)

if(TARGET keel::cuda)
  keel_program(cuda_layer_bench cuda/layer_bench.cu)
  target_link_libraries(cuda_layer_bench PRIVATE benchmark::benchmark)
  target_include_directories(cuda_layer_bench PRIVATE .)
endif()

if(TARGET keel::checkpoint)
  keel_program(checkpoint_bench cpu/checkpoint_bench.cpp)
  target_link_libraries(checkpoint_bench PRIVATE benchmark::benchmark keel::checkpoint)
  target_include_directories(checkpoint_bench PRIVATE .)
endif()
