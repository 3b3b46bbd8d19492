# The block-scaled GEMM's kernels. rows.h explains the columns, and plan.h chooses among the rows.

kernel_table(scaled_gemm sm90 ROW scaled::Row HEADER scaled_gemm/sm90/launch.cuh
  LAUNCH scaled::sm90::launch_scaled_gemm FILE all NAME @tile_rows@x@tile_columns@ ROWS
  "dtype          tile_rows  tile_columns  consumers  stages"
  "float8_e4m3fn  256        256           2          4"
  "float8_e4m3fn  192        256           3          5"
  "float8_e4m3fn  128        512           2          4")

kernel_table(scaled_cast sm90 ROW scaled::CastRow HEADER scaled_gemm/sm90/cast.cuh
  LAUNCH scaled::sm90::launch_cast FILE all NAME @source@ ROWS
  "dtype   source"
  "16-bit  plain"
  "16-bit  activation_gradient")
