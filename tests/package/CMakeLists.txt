# A user's project, which scripts/test-package builds outside the checkout. Given KEEL_URL it fetches
# keel, and otherwise it finds an installed one.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)

if(WITH_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual)
  enable_language(CUDA)
endif()
enable_testing()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(KEEL_URL)
  # [fetch]
  include(FetchContent)
  FetchContent_Declare(keel GIT_REPOSITORY "${KEEL_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(keel)
  # [end]
elseif(WITH_COMPONENTS)
  # [components]
  find_package(keel 0.2 REQUIRED COMPONENTS checkpoint mpi OPTIONAL_COMPONENTS cuda)
  # [end]
else()
  # [find]
  find_package(keel 0.2 REQUIRED)
  # [end]
endif()

if(WITH_COMPONENTS)
  add_executable(train components.cpp)
  target_link_libraries(train PRIVATE keel::checkpoint keel::mpi)
else()
  # [link]
  add_executable(train first_step.cpp)
  target_link_libraries(train PRIVATE keel::keel)
  # [end]
endif()
add_test(NAME train COMMAND train)

if(WITH_CUDA)
  add_executable(on_device on_device.cu)
  target_link_libraries(on_device PRIVATE keel::cuda)
  add_test(NAME on_device COMMAND on_device)
endif()

# It shows what the user's flags are without keel.
add_library(bystander OBJECT bystander.cpp)
