# Each option is read from -D, else from the environment variable of the same name, else it takes its default.
# Lists may be separated by commas or semicolons.
function(build_option name default)
  if(DEFINED ${name})
    set(value "${${name}}")
  elseif(NOT "$ENV{${name}}" STREQUAL "")
    set(value "$ENV{${name}}")
  else()
    set(value "${default}")
  endif()
  string(REPLACE "," ";" value "${value}")
  set(allowed ${ARGN})
  foreach(item IN LISTS value)
    if(NOT item IN_LIST allowed)
      list(JOIN allowed ", " allowed)
      message(FATAL_ERROR "${name} holds '${item}'; expected any of: ${allowed}.")
    endif()
  endforeach()
  set(${name} "${value}" PARENT_SCOPE)
endfunction()

# An operator is a folder of csrc/ that has a table of kernels.
get_filename_component(CSRC ${CMAKE_CURRENT_LIST_DIR}/../csrc ABSOLUTE)
file(GLOB OPERATORS RELATIVE ${CSRC} ${CSRC}/*/kernels.cmake)
list(TRANSFORM OPERATORS REPLACE "/kernels.cmake" "")

#            name                      default                  allowed values
build_option(JAX_FLASHATTN_CUDA_ARCHS  auto                     auto none 80 86 87 89 90 90a 100 103 110 120 121)
# These narrow the set of kernels, for short rebuilds.
build_option(JAX_FLASHATTN_OPERATORS   "${OPERATORS}"           ${OPERATORS})
build_option(JAX_FLASHATTN_DTYPES      "bfloat16;float16"       bfloat16 float16)
build_option(JAX_FLASHATTN_HEAD_DIMS   "64;128;256;512"         64 128 256 512)
