# The kernels of the residual norm. rows.h explains the columns, and plan.h chooses among the rows.
#
# In the backward pass a thread holds its share of two rows and of the columns' sums, which takes most of the 128
# registers that 512 threads leave it.
kernel_table(norm_forward sm80 ALSO_FOR_HOPPER ROW norm::ForwardRow HEADER norm/sm80/forward.cuh
  LAUNCH norm::sm80::launch_forward NAME @thread_runs@x@max_threads@ ROWS
  "dtype   thread_runs  max_threads"
  "16-bit  2            512")

kernel_table(norm_backward sm80 ALSO_FOR_HOPPER ROW norm::BackwardRow HEADER norm/sm80/backward.cuh
  LAUNCH norm::sm80::launch_backward NAME @thread_runs@x@max_threads@ ROWS
  "dtype   thread_runs  max_threads"
  "16-bit  2            512")
