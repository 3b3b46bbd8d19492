# The kernels of `quantize`. rows.h explains the columns, and plan.h chooses among the rows.
kernel_table(quantize sm80 ALSO_FOR_HOPPER ROW quantize::Row HEADER quantize/sm80/kernels.cuh
  LAUNCH quantize::sm80::launch_quantize FILE all NAME @kind@ ROWS
  "dtype    kind"
  "16-bit   held"
  "16-bit   chunked"
  "16-bit   transposing"
  "float32  held"
  "float32  chunked"
  "float32  transposing")
