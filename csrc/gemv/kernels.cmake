# The matrix-vector product of decoding. rows.h explains the columns, and plan.h chooses among the rows.
#
# Two steps keep memory busy. With more, the loads of the tokens wait behind them.
kernel_table(gemv sm90 ROW gemv::Row HEADER gemv/sm90/kernel.cuh
  LAUNCH gemv::sm90::launch_gemv OPTIONS --ftz=true NAME @steps_in_flight@ ROWS
  "dtype   steps_in_flight"
  "16-bit  2")
