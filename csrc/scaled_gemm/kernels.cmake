# The block-scaled GEMM's kernels. rows.h explains the columns, and plan.h chooses among the rows.

# A consumer thread has 64 registers for its sums and 64 for one block's product, so three consumers fit. Two with twice
# the sums each cannot keep the tensor cores busy while they add. Five stages of 41 KB fill the shared memory.
kernel_table(scaled_gemm sm90 ROW scaled::Row HEADER scaled_gemm/sm90/launch.cuh
  LAUNCH scaled::sm90::launch_scaled_gemm NAME @features@ ROWS
  "dtype   features     tile_rows  stages"
  "16-bit  plain        192        5"
  "16-bit  swiglu       192        5"
  "16-bit  swiglu_cast  192        5"
  "16-bit  general      192        5")

kernel_table(scaled_cast sm90 ROW scaled::CastRow HEADER scaled_gemm/sm90/cast.cuh
  LAUNCH scaled::sm90::launch_cast NAME @source@ ROWS
  "dtype   source"
  "16-bit  plain"
  "16-bit  activation_gradient")
