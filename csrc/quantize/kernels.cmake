# The kernels of `quantize`. rows.h explains the columns, and plan.h chooses among the rows.
# The families share their code, but only Hopper's can use the instruction that rounds to 8 bits.
set(quantize_rows
  "dtype    kind         thread_runs"
  "16-bit   held         4"
  "16-bit   held         8"
  "16-bit   chunked      8"
  "16-bit   transposing  8"
  "float32  held         4"
  "float32  held         8"
  "float32  chunked      8"
  "float32  transposing  8")
foreach(family IN ITEMS sm90 sm80)
  kernel_table(quantize ${family} ROW quantize::Row HEADER quantize/kernels.cuh
    LAUNCH quantize::launch_quantize NAME @kind@_@thread_runs@ ROWS ${quantize_rows})
endforeach()
