# kernel_table(), with which each csrc/<operator>/kernels.cmake lists its kernels:
#
#   kernel_table(attention_forward sm90
#     ROW attention::ForwardRow           a struct in <operator>/rows.h, with a field for each column
#     HEADER attention/forward/sm90/launch.cuh
#     LAUNCH attention::sm90::launch_forward    a template over a type whose `kRow` is the row
#     NAME d@key_dim@/@kind@              follows <operation>/<family>/<dtype>/ in the kernel's name
#     FILE d@head_dim@                    rows that agree in this are compiled together
#     OPTIONS --ftz=true                  for nvcc
#     ALSO_FOR_HOPPER                     marks an sm80 table that has no sm90 counterpart
#     ROWS "dtype   kind   key_dim"       a heading: some of the struct's fields, in its order
#          "16-bit  tiled  64")           a row for bfloat16 and one for float16
#
# A cell is a number, true, false, or an enumerator in snake case. Every row goes into the planner's table, in every
# build. Only those that the build's options ask for are compiled.

function(cell_in_cpp variable row_type column cell)
  if(NOT cell MATCHES "^([0-9.]+|true|false)$")
    string(REPLACE "_" ";" words ${cell})
    set(cell "decltype(${row_type}::${column})::k")
    foreach(word IN LISTS words)
      string(SUBSTRING ${word} 0 1 initial)
      string(SUBSTRING ${word} 1 -1 rest)
      string(TOUPPER ${initial} initial)
      string(APPEND cell ${initial}${rest})
    endforeach()
  endif()
  set(${variable} ${cell} PARENT_SCOPE)
endfunction()

# Reads kernel_table()'s variables, and appends to its TABLE_ENTRIES.
function(add_row columns cells)
  set(fields "")
  set(description "")
  foreach(column cell IN ZIP_LISTS columns cells)
    set(${column} ${cell})  # For NAME and FILE.
    cell_in_cpp(value ${TABLE_ROW} ${column} ${cell})
    list(APPEND fields ".${column} = ${value}")
    list(APPEND description ${column}=${cell})
  endforeach()
  set(dims ${key_dim})  # For NAME: 128, or 192v128.
  if("value_dim" IN_LIST columns AND NOT value_dim EQUAL key_dim)
    string(APPEND dims v${value_dim})
  endif()
  list(JOIN fields ", " fields)
  list(JOIN description " " description)
  string(CONFIGURE "${operation}/${family}/${dtype}/${TABLE_NAME}" name @ONLY)
  string(APPEND TABLE_ENTRIES "    {\"${name}\", \"${description}\", ${TABLE_ROW}{${fields}}},\n")
  set(TABLE_ENTRIES "${TABLE_ENTRIES}" PARENT_SCOPE)

  # The build option, and FILE, count a dimension as the next power of two, and MLA's 576 as 512.
  set(head_dim 64)
  while("key_dim" IN_LIST columns AND head_dim LESS key_dim AND head_dim LESS 512)
    math(EXPR head_dim "2 * ${head_dim}")
  endwhile()
  if(KERNEL_FAMILIES AND OPERATOR IN_LIST JAX_FLASHATTN_OPERATORS
     AND (dtype IN_LIST JAX_FLASHATTN_DTYPES OR NOT dtype MATCHES "float16$")
     AND (NOT "key_dim" IN_LIST columns OR head_dim IN_LIST JAX_FLASHATTN_HEAD_DIMS)
     AND (family IN_LIST KERNEL_FAMILIES OR TABLE_ALSO_FOR_HOPPER))
    string(CONFIGURE "${operation}_${TABLE_FILE}" file @ONLY)
    compile_row(${name} "${TABLE_ROW} kRow{${fields}}" ${file})
  endif()
endfunction()

function(kernel_table operation family)
  cmake_parse_arguments(TABLE "ALSO_FOR_HOPPER" "ROW;HEADER;LAUNCH;NAME;FILE" "OPTIONS;ROWS" ${ARGN})
  set(TABLE_ENTRIES "")
  foreach(line IN LISTS TABLE_ROWS)
    string(REGEX MATCHALL "[^ ]+" words "${line}")
    list(POP_FRONT words dtypes)
    if(dtypes STREQUAL "dtype")
      set(columns family dtype ${words})
      continue()
    endif()
    string(REPLACE "16-bit" "bfloat16;float16" dtypes ${dtypes})
    foreach(dtype IN LISTS dtypes)
      set(cells ${family} ${dtype} ${words})
      list(LENGTH columns expected)
      list(LENGTH cells count)
      if(NOT count EQUAL expected)
        message(FATAL_ERROR "The row '${line}' of ${operation} does not have one cell for each column.")
      endif()
      add_row("${columns}" "${cells}")
    endforeach()
  endforeach()
  set(file ${PROJECT_BINARY_DIR}/tables/${operation}_${family}.cc)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/table.cc.in ${file} @ONLY)
  target_sources(_extension PRIVATE ${file})
endfunction()
