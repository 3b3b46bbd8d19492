# The grouped product of 16-bit rows and 8-bit weights. rows.h explains the columns.
#
# A consumer thread has a register for each row of a tile, half of them for one step's product, and 32 for the weights.
# Four stages of 48 KB fill the shared memory.
kernel_table(weight_only sm90 ROW weight_only::Row HEADER weight_only/sm90/kernel.cuh
  LAUNCH weight_only::sm90::launch_weight_only NAME @tile_rows@x256 ROWS
  "dtype   tile_rows  row_unit  stages"
  "16-bit  128        16        4")
