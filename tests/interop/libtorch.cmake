# Built only where there is a LibTorch; scripts/test-libtorch installs one.
if(NOT TARGET keel::libtorch OR NOT TARGET keel::mpi)
  return()
endif()

# One file, because LibTorch's headers take most of the time. keel's come first, to stand alone.
keel_unity(libtorch_files libtorch.cpp "${PROJECT_SOURCE_DIR}/include/keel/interop/libtorch.hpp"
  interop/optimizer_test.cpp interop/tensors_test.cpp interop/saving_test.cpp interop/engine_test.cpp)
keel_program(libtorch_tests ${libtorch_files})
target_link_libraries(libtorch_tests PRIVATE test_support keel::libtorch keel::mpi keel::checkpoint)
target_compile_definitions(libtorch_tests
  PRIVATE KEEL_ARCHIVE_V1="${CMAKE_CURRENT_SOURCE_DIR}/data/libtorch-v1.pt")
keel_unoptimised(libtorch_tests)
add_test(NAME "libtorch: optimizer" COMMAND libtorch_tests "~[ranks]")
add_test(NAME "libtorch: two ranks" COMMAND ${KEEL_MPIRUN} 2 $<TARGET_FILE:libtorch_tests> "[ranks]")

if(TARGET keel::cuda AND TARGET torch_cuda)
  keel_program(libtorch_cuda_tests interop/stream_test.cu)
  target_link_libraries(libtorch_cuda_tests PRIVATE test_support keel::libtorch)
  keel_unoptimised(libtorch_cuda_tests)
  add_test(NAME "libtorch: streams" COMMAND libtorch_cuda_tests)
  set_tests_properties("libtorch: streams" PROPERTIES SKIP_RETURN_CODE 4)
  add_dependencies(libtorch_tests libtorch_cuda_tests)
endif()
