cmake_minimum_required(VERSION 3.26)
project(jax_flashattn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

include(cmake/options.cmake)
include(cmake/architectures.cmake)
include(cmake/tables.cmake)
if(KERNEL_FAMILIES)
  include(cmake/kernels.cmake)  # First, since a target takes its CUDA settings when it is made.
endif()

# STABLE_ABI takes effect only under the setting wheel.py-api, which `make wheel` passes.
nanobind_add_module(_extension NB_STATIC STABLE_ABI csrc/module.cc)
target_include_directories(_extension PRIVATE csrc)
install(TARGETS _extension LIBRARY DESTINATION jax_flashattn)

# Every build has the planners, so that a machine without CUDA can say what a GPU would run.
foreach(OPERATOR IN LISTS OPERATORS)
  include(csrc/${OPERATOR}/kernels.cmake)
  target_sources(_extension PRIVATE csrc/ffi/${OPERATOR}.cc)
endforeach()
target_sources(_extension PRIVATE csrc/ffi/kda_layer.cc)

if(KERNEL_FAMILIES)
  write_kernel_files()
  list(JOIN MACHINE_CODE_ARCHS "," archs)
  target_compile_definitions(_extension PRIVATE JFA_MACHINE_CODE_ARCHS=${archs})
  target_link_libraries(_extension PRIVATE kernels xla_entry CUDA::cudart_static)
endif()
