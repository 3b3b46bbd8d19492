# The block-scaled GEMM's kernels. rows.h explains the columns, and plan.h chooses among the rows.

kernel_table(scaled_gemm sm90 ROW scaled::Row HEADER scaled_gemm/sm90/launch.cuh
  LAUNCH scaled::sm90::launch_scaled_gemm FILE all NAME @tile_rows@x@tile_columns@_@looks_ahead@_@stages_out@ ROWS
  "dtype          tile_rows  tile_columns  consumers  stages looks_ahead stages_out"
  "float8_e4m3fn  192        256           3          5 true false"
  "float8_e4m3fn  192        256           3          5 false false"
  "float8_e4m3fn  192        256           3          4 true true"
  "float8_e4m3fn  256        256           2          4 true false"
  "float8_e4m3fn  128        512           2          4 true false")

kernel_table(scaled_cast sm90 ROW scaled::CastRow HEADER scaled_gemm/sm90/cast.cuh
  LAUNCH scaled::sm90::launch_cast FILE all NAME @source@ ROWS
  "dtype   source"
  "16-bit  plain"
  "16-bit  activation_gradient")
