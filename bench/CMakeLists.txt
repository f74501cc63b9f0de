# scripts/bench builds these by name, and scripts/lint parses the CPU's. scripts/gpu-check has nvcc
# build those that it needs.
set_property(DIRECTORY PROPERTY EXCLUDE_FROM_ALL ON)
include_directories(.)

function(keel_benchmark name source)
  keel_program(${name} ${source})
  target_link_libraries(${name} PRIVATE benchmark::benchmark ${ARGN})
endfunction()

# A library for the scripts in peers/ to load.
function(keel_bridge name source)
  add_library(${name} MODULE ${source})
  target_link_libraries(${name} PRIVATE keel::keel keel_warnings ${ARGN})
endfunction()

keel_benchmark(cpu_bench cpu/step_bench.cpp)
keel_benchmark(cpu_layer_bench cpu/layer_bench.cpp)
keel_benchmark(cpu_cast_bench cpu/cast_bench.cpp)
keel_bridge(cpu_steps peers/cpu_steps.cpp)
keel_bridge(cpu_layers peers/cpu_layers.cpp)
keel_bridge(cpu_casts peers/cpu_casts.cpp)

if(TARGET keel::muon)
  keel_bridge(cpu_muon peers/cpu_muon.cpp keel::muon)
endif()

if(TARGET keel::mpi)
  keel_benchmark(engine_bench cpu/engine_bench.cpp keel::mpi)
endif()

if(TARGET keel::checkpoint)
  keel_benchmark(checkpoint_bench cpu/checkpoint_bench.cpp keel::checkpoint)
endif()

if(TARGET keel::libtorch)
  keel_benchmark(libtorch_bench interop/libtorch_bench.cpp keel::libtorch)
endif()

if(TARGET keel::cuda)
  keel_program(cuda_bench cuda/quick.cu)
  keel_program(cuda_cast_bench cuda/casts.cu)
  keel_benchmark(cuda_layer_bench cuda/layer_bench.cu)
  keel_bridge(cuda_steps cuda/quick.cu keel::cuda CUDA::cudart)
endif()
