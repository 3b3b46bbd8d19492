# The kernel between the products of linear_cross_entropy. rows.h explains the columns, and plan.h chooses among the rows.
#
# A CTA takes one token. Memory bounds it, so Hopper has nothing to add. The soft cap needs more registers than two
# CTAs of 512 threads have.
kernel_table(cross_entropy sm80 ALSO_FOR_HOPPER ROW cross_entropy::Row HEADER cross_entropy/sm80/kernel.cuh
  LAUNCH cross_entropy::sm80::launch_cross_entropy OPTIONS --ftz=true NAME @features@/@threads@ ROWS
  "dtype   features  threads"
  "16-bit  plain     512"
  "16-bit  soft_cap  384")

# The first product with the exponentials in its epilogue. They need bfloat16's range. A consumer thread has one
# accumulator register for each column of a tile, and five stages of 40 KB fill the shared memory.
kernel_table(cross_entropy_fused sm90 ROW cross_entropy::FusedRow HEADER cross_entropy/sm90/launch.cuh
  LAUNCH cross_entropy::sm90::launch_fused OPTIONS --ftz=true NAME @tile_tokens@x@tile_columns@ ROWS
  "dtype     tile_tokens  tile_columns  stages"
  "bfloat16  128          192           5")
