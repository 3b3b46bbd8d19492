# Paged attention's own kernels. rows.h explains the columns, and plan.h chooses among the rows. On Hopper, sequences
# with few queries take the table attention_decode instead.
set(options --ftz=true --prec-div=false)

# A taller tile loads less for each product, and a third consumer keeps the exponential units busy at dimension 64.
# 8-bit blocks need two more stages to land in, which at dimension 256 leaves room for 48 keys.
kernel_table(paged_attention sm90 ROW paged::Row HEADER paged/sm90/kernel.cuh
  LAUNCH paged::sm90::launch_prefill OPTIONS ${options}
  NAME d@key_dim@/pages@page_bits@_@tile_rows@x@block_keys@ ROWS
  "dtype   page_bits  key_dim  tile_rows  block_keys  stages"
  "16-bit  16          64      192        128         3"
  "16-bit  16         128      128        128         2"
  "16-bit  16         128      192         80         3"
  "16-bit  16         256      128         80         2"
  "16-bit   8         128      128        128         2"
  "16-bit   8         256      128         48         2")

kernel_table(paged_attention sm80 ROW paged::Row HEADER paged/sm80/kernel.cuh
  LAUNCH paged::sm80::launch_attention OPTIONS ${options}
  NAME d@key_dim@/pages@page_bits@_@tile_rows@x@block_keys@ ROWS
  "dtype   page_bits  key_dim  tile_rows  block_keys"
  "16-bit  16          64      64         128"
  "16-bit  16         128      64          64"
  "16-bit  16         256      64          32")
