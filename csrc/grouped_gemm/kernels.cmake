# The grouped GEMM's kernels. rows.h explains the columns, and plan.h chooses among the rows.

# A consumer thread has one accumulator register for each row of a tile, and at most 240 in all. The plain epilogue
# needs some 40, and loading `c` more. Wgrad's tile rows are contiguous in lhs, so they come in TMA boxes of 64. Five
# stages of 40 KB fill the shared memory. In raster groups of 12, L2 holds the operands of the tiles in flight.
kernel_table(grouped_gemm sm90 ROW grouped::Row HEADER grouped_gemm/sm90/launch.cuh
  LAUNCH grouped::sm90::launch_grouped_gemm NAME @pass@/@features@/@tile_rows@x@tile_columns@ ROWS
  "dtype   pass     features  tile_rows  tile_columns  row_unit  stages  cluster_ctas  raster_group"
  "16-bit  forward  plain     192        256           16        5       2             12"
  "16-bit  forward  general   160        256           32        5       2             12"
  "16-bit  dgrad    plain     192        256           16        5       2             12"
  "16-bit  dgrad    general   160        256           32        5       2             12"
  "16-bit  wgrad    plain     192        256           64        5       2             12"
  "16-bit  wgrad    general   192        256           64        5       2             12")

# A fourth warpgroup gathers, and leaves the consumers fewer registers. In forward and dgrad, the CTAs of a gathering
# cluster divide the rows, not the columns. The activation's gradient stages 48 KB, so five stages hold 144 rows a CTA.
kernel_table(grouped_gemm_fused sm90 ROW grouped::Row HEADER grouped_gemm/sm90/launch.cuh
  LAUNCH grouped::sm90::launch_grouped_gemm NAME @pass@/@features@/@tile_rows@x@tile_columns@ ROWS
  "dtype   pass     features             tile_rows  tile_columns  row_unit  stages  cluster_ctas  raster_group  gathers"
  "16-bit  forward  plain                384        128           64        5       2             6             true"
  "16-bit  wgrad    plain                192        256           64        5       2             12            true"
  "16-bit  dgrad    activation_gradient  288        128           96        5       2             6             true"
  "16-bit  dgrad    activation_gradient  144        256           48        5       2             12            false")

# These have the registers for every feature. Four stages of 24 KB are as many as every GPU has room for. In raster
# groups of 16, the tiles in flight cover about as many rows as columns.
kernel_table(grouped_gemm sm80 ROW grouped::Row HEADER grouped_gemm/sm80/launch.cuh
  LAUNCH grouped::sm80::launch_grouped_gemm NAME @pass@/@features@/@tile_rows@x@tile_columns@ ROWS
  "dtype   pass     features  tile_rows  tile_columns  row_unit  stages  cluster_ctas  raster_group"
  "16-bit  forward  general   128        256           32        4       1             16"
  "16-bit  dgrad    general   128        256           32        4       1             16"
  "16-bit  wgrad    general   128        256           32        4       1             16")
