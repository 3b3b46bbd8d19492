# The targets `kernels` (CUDA) and `xla_entry`, which only a build with kernels has. Neither depends on the Python version.
set(CMAKE_CUDA_ARCHITECTURES OFF)  # compile_row() sets them file by file.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# NVIDIA's wheels have lib where nvcc expects lib64, and no unversioned libcudart.so for CMake to find.
cmake_path(SET wheel_libraries NORMALIZE ${CMAKE_CUDA_COMPILER}/../../lib)
if(wheel_libraries MATCHES "/nvidia/cu13/lib$")
  string(APPEND CMAKE_CUDA_FLAGS_INIT " \"-L${wheel_libraries}\"")
  set(CUDA_CUDART ${wheel_libraries}/libcudart.so.13 CACHE FILEPATH "")
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.3 REQUIRED)

# Finds a build requirement's folder without importing it.
function(find_python_package variable package)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The kernels need the headers of the Python package ${package}, which is not installed. "
                        "A build without isolation needs HEADERS of cmake/toolkit.py installed first. One with "
                        "isolation fetches them if nvcc is on the PATH or in CUDACXX.")
  endif()
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()
find_python_package(CUTLASS_PACKAGE cutlass_library)
find_python_package(JAXLIB_PACKAGE jaxlib)

# Object libraries, because kernels register themselves and a linker drops unreferenced archives.
add_library(kernels OBJECT)
target_include_directories(kernels PRIVATE csrc)
target_include_directories(kernels SYSTEM PRIVATE ${CUTLASS_PACKAGE}/source/include)
# NDEBUG in every build type: CuTe's assertions make ptxas serialise WGMMA.
target_compile_definitions(kernels PRIVATE NDEBUG CUTLASS_ENABLE_GDC_FOR_SM90)
target_compile_options(kernels PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills
                                       -Xcompiler=-Wno-deprecated-declarations)

add_library(xla_entry OBJECT csrc/ffi/xla_entry.cc)
target_include_directories(xla_entry PRIVATE csrc)
target_include_directories(xla_entry SYSTEM PRIVATE ${JAXLIB_PACKAGE}/include ${CUDAToolkit_INCLUDE_DIRS})

# nvcc's options for one family's code. The sm80 family is compiled to PTX once. That PTX is assembled for each
# of `archs`, and also embedded, so that the driver can compile it for any other GPU from 8.0 on.
function(code_options variable family archs)
  if(family STREQUAL "sm90")
    set(options --generate-code=arch=compute_90a,code=sm_90a)
  elseif(family STREQUAL "sm80")
    list(TRANSFORM archs PREPEND --generate-code=arch=compute_80,code=sm_ OUTPUT_VARIABLE options)
    list(APPEND options --generate-code=arch=compute_80,code=compute_80)
  else()
    message(FATAL_ERROR "A kernel's family is '${family}'; expected sm80 or sm90.")
  endif()
  set(${variable} ${options} PARENT_SCOPE)
endfunction()

# Adds a row's launch function to a generated source file. It reads kernel_table()'s variables.
#
# An operator's rows of one family share a file, since parsing CuTe takes as long as compiling three kernels.
function(compile_row name declaration)
  set(archs ${SM80_ARCHS})
  if(TABLE_ALSO_FOR_HOPPER AND "sm90" IN_LIST KERNEL_FAMILIES)
    list(APPEND archs 90)
  endif()
  code_options(options ${family} "${archs}")
  list(APPEND options ${TABLE_OPTIONS})
  # The type becomes part of the kernel's mangled name, which a profile shows. nvcc optimises a kernel differently if
  # that name contains "cutlass", and the tile sizes and register budgets were tuned for that code.
  string(MAKE_C_IDENTIFIER cutlass_${name} type)
  string(JOIN _ stem ${OPERATOR} ${TABLE_FILE})
  if(TABLE_ALSO_FOR_HOPPER)
    string(APPEND stem _also_for_hopper)
  endif()
  set(file ${PROJECT_BINARY_DIR}/instantiations/${family}/${stem}.cu)
  set_property(GLOBAL APPEND PROPERTY KERNEL_FILES ${file})
  set_property(GLOBAL APPEND PROPERTY ${file}_includes "#include \"${TABLE_HEADER}\"")
  set_property(GLOBAL APPEND_STRING PROPERTY ${file}_entries "struct ${type} { static constexpr ${declaration}; };
static const LauncherRegistration register_${type}(\"${name}\", &${TABLE_LAUNCH}<${type}>);\n")
  get_source_file_property(earlier ${file} COMPILE_OPTIONS)
  if(earlier AND NOT earlier STREQUAL options)
    message(FATAL_ERROR "${name} has other options than the rest of ${stem}.cu; its table needs a FILE of its own.")
  endif()
  set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

# Call once, after the last kernel_table().
function(write_kernel_files)
  get_property(files GLOBAL PROPERTY KERNEL_FILES)
  list(REMOVE_DUPLICATES files)
  foreach(file IN LISTS files)
    get_property(includes GLOBAL PROPERTY ${file}_includes)
    list(REMOVE_DUPLICATES includes)
    list(JOIN includes "\n" KERNEL_INCLUDES)
    get_property(KERNEL_ENTRIES GLOBAL PROPERTY ${file}_entries)
    configure_file(${PROJECT_SOURCE_DIR}/cmake/kernel.cu.in ${file} @ONLY)
    target_sources(kernels PRIVATE ${file})
  endforeach()
endfunction()
