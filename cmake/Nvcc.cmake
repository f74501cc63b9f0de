# Turns CUDA on for keel's own programs, if there is an nvcc.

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
else()
  message(STATUS "keel: no nvcc, so only the CPU back end is built")
endif()
