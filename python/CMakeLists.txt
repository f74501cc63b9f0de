# The native parts of keel_torch. pip builds this folder, as ../pyproject.toml says.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)  # For the CUDA runtime.

# First, because it is the longest to compile.
if(TARGET keel::cuda)
  nanobind_add_module(_cuda NB_DOMAIN keel NB_SUPPRESS_WARNINGS NOMINSIZE
    src/cuda_kernels.cu src/cuda_casts.cu src/cuda_module.cpp)
  target_link_libraries(_cuda PRIVATE keel::cuda keel_warnings)
  install(TARGETS _cuda DESTINATION keel_torch COMPONENT python)
endif()

nanobind_add_module(_core NB_DOMAIN keel NB_SUPPRESS_WARNINGS NOMINSIZE
  src/cpu_kernels.cpp src/cpu_casts.cpp src/int8_slot.cpp src/module.cpp src/bind_casts.cpp)
set_source_files_properties(src/module.cpp src/bind_casts.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(_core PRIVATE keel::keel keel_warnings)
install(TARGETS _core DESTINATION keel_torch COMPONENT python)

# `python -m keel_torch plan` runs this. The rest of the package does without its two libraries.
keel_require(nlohmann_json OPTIONAL)
keel_require(CLI11 OPTIONAL)
if(TARGET nlohmann_json::nlohmann_json AND TARGET CLI11::CLI11)
  keel_add_components(deepspeed)
  keel_program(keel-plan ../examples/plan/main.cpp ../examples/common/flags.cpp)
  target_link_libraries(keel-plan PRIVATE keel::deepspeed CLI11::CLI11)
  keel_unoptimised(keel-plan)
  install(TARGETS keel-plan DESTINATION keel_torch COMPONENT python)
endif()
