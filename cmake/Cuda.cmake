# Defines keel::cuda if nvcc is found, and keel::nccl if NCCL is too.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    find_program(KEEL_NVCC nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
    if(KEEL_NVCC)
      set(CMAKE_CUDA_COMPILER "${KEEL_NVCC}" CACHE FILEPATH "The CUDA compiler")
    endif()
  endif()
  # PTX alone runs on every later GPU, and builds fastest.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual CACHE STRING "CUDA architectures")
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
    enable_language(CUDA)
  endif()
  if(NOT CMAKE_CUDA_COMPILER_LOADED)
    message(STATUS "keel: no nvcc, so only the CPU back end is built")
    return()
  endif()
endif()

find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND)
  return()
endif()

# nvcc finds its own CUB and Thrust, and the program chooses how it links the runtime.
add_library(keel_cuda INTERFACE)
add_library(keel::cuda ALIAS keel_cuda)
target_link_libraries(keel_cuda INTERFACE keel::keel ${CMAKE_DL_LIBS})  # NVTX loads its profiler.
if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.25.2)
  target_compile_features(keel_cuda INTERFACE cuda_std_20)
else()
  # Debian 12's CMake does not know that nvcc has C++20.
  target_compile_options(keel_cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
endif()

find_path(KEEL_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT PATH_SUFFIXES include)
find_library(KEEL_NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} ENV NCCL_ROOT PATH_SUFFIXES lib)
if(KEEL_NCCL_INCLUDE_DIR AND KEEL_NCCL_LIBRARY)
  find_package(Threads REQUIRED)
  add_library(keel_nccl INTERFACE)
  add_library(keel::nccl ALIAS keel_nccl)
  target_include_directories(keel_nccl SYSTEM INTERFACE "${KEEL_NCCL_INCLUDE_DIR}")
  target_link_libraries(keel_nccl INTERFACE keel::cuda "${KEEL_NCCL_LIBRARY}" Threads::Threads)
endif()
