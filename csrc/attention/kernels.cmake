# Attention's kernels. rows.h explains the columns, and plan.h chooses among the rows.
#
# A float32 fragment of N columns takes N / 2 registers of each thread, and a packed one N / 4.
# sm90: a CTA has 227 KB of shared memory, and a consumer thread 240 registers (160 with three consumers).
# sm80: a CTA has 99 KB, and a thread 255 registers.
set(options --ftz=true --prec-div=false)

# Each 64 queries of a tile take a consumer warpgroup. At dimension 64 the softmax takes longer than the products, and
# a third consumer keeps its units busy. At 128 a third one saves a third of the loads, but its taller tile wastes more
# at the band's edges. A lone consumer serves problems too small to give every SM a taller tile. A block of 208 keys
# holds all of a vision transformer's 197.
kernel_table(attention_forward sm90 ROW attention::ForwardRow HEADER attention/forward/sm90/launch.cuh
  LAUNCH attention::sm90::launch_forward OPTIONS ${options} FILE forward
  NAME d@dims@/@features@/@kind@_@tile_queries@x@block_keys@ ROWS
  "dtype   kind    features  key_dim  value_dim  tile_queries  block_keys  stages  speed  from_keys"
  "16-bit  tiled   plain       64       64        192           128         3       115      0"
  "16-bit  tiled   plain       64       64        128           128         3       100      0"
  "16-bit  tiled   plain       64       64        128           208         2        95      0"
  "16-bit  tiled   plain       96       96        192            96         3       120      0"
  "16-bit  tiled   plain       96       96        128           128         2       100      0"
  "16-bit  tiled   plain      128      128        192            80         2       105   1024"
  "16-bit  tiled   plain      128      128        128           128         2       100      0"
  "16-bit  tiled   plain      128      128         64           128         3        65      0"
  "16-bit  tiled   plain      192      128        128           128         2       100      0"
  "16-bit  tiled   plain      192      192        128           112         2       100      0"
  "16-bit  tiled   plain      256      256        128            80         2       100      0"
  "16-bit  tiled   dropout     64       64        128           128         3       100      0"
  "16-bit  tiled   dropout    128      128        128           128         2       100      0"
  "16-bit  tiled   mask        64       64        192           128         3       115      0"
  "16-bit  tiled   mask        64       64        128           128         3       100      0"
  "16-bit  tiled   mask       128      128        128           128         2       100      0"
  "16-bit  tiled   mask       256      256        128            64         2       100      0"
  "16-bit  tiled   cap        128      128        128           128         2       100      0"
  "16-bit  tiled   cap        256      256        128            80         2       100      0"
  "16-bit  tiled   terms       64       64        128           128         3       100      0"
  "16-bit  tiled   terms      128      128        128           128         2       100      0"
  "16-bit  tiled   general     64       64        128           128         3       100      0"
  "16-bit  tiled   general    128      128        128            96         2       100      0"
  "16-bit  tiled   general    256      256        128            48         2       100      0"
  "16-bit  decode  general     64       64         64            96         6       100      0"
  "16-bit  decode  general    128      128         64            96         4       100      0"
  "16-bit  decode  general    256      256         64            48         4       100      0")

# Decoding. decode/params.h explains the columns. The bytes in flight set the speed: at dimension 128, three stages
# starve the consumer, and six are 1 to 4% slower than four. Beside an 8-bit cache, the widener takes the second
# consumer's place.
kernel_table(attention_decode sm90 ROW attention::DecodeRow HEADER attention/decode/sm90/kernel.cuh
  LAUNCH attention::sm90::launch_decode OPTIONS ${options} FILE decode
  NAME d@dims@/cache@cache_bits@_@tile_rows@x@block_keys@ ROWS
  "dtype   cache_bits  key_dim  value_dim  tile_rows  block_keys  stages  narrow_stages"
  "16-bit  16           64       64        128        128         12      0"
  "16-bit  16          128      128        128        128          4      0"
  "16-bit  16          256      256        128         64          5      0"
  "16-bit   8           64       64         64        128          4      9"
  "16-bit   8          128      128         64        128          4      5"
  "16-bit   8          256      256         64         64          4      4")

# The dK and dV kernel of a two-kernel row has the registers and shared memory that dQ takes in a fused one. At
# 192 and 128, dK and dV leave no registers for dQ, so there is no fused row.
kernel_table(attention_backward sm90 ROW attention::BackwardRow HEADER attention/backward/sm90/launch.cuh
  LAUNCH attention::sm90::launch_backward OPTIONS ${options} FILE backward
  NAME d@dims@/@features@/@kind@_@tile_keys@x@block_queries@ ROWS
  "dtype   kind        features  key_dim  value_dim  tile_keys  block_queries  stages  d_out_stages  pairs_ahead  held_columns"
  "16-bit  fused       plain       64       64        128        128            2       2             2            0"
  "16-bit  fused       plain       96       96        128         64            2       2             8            0"
  "16-bit  fused       plain      128      128        128         64            2       2             8            0"
  "16-bit  fused       plain      192      192        128         48            2       1             6          192"
  "16-bit  fused       plain      256      256        128         48            2       1             2           96"
  "16-bit  fused       dropout     64       64        128         96            2       2             2            0"
  "16-bit  fused       dropout    128      128        128         64            2       2             2            0"
  "16-bit  fused       mask        64       64        128        128            2       2             2            0"
  "16-bit  fused       mask       128      128        128         64            2       2             2            0"
  "16-bit  fused       mask       256      256        128         48            2       1             2            0"
  "16-bit  fused       cap        128      128        128         64            2       2             1            0"
  "16-bit  fused       cap        256      256        128         48            2       1             2            0"
  "16-bit  fused       terms       64       64        128        128            2       2             0            0"
  "16-bit  fused       terms      128      128        128         64            2       2             2            0"
  "16-bit  fused       general     64       64        128         64            2       2             2            0"
  "16-bit  fused       general    128      128        128         48            2       2             0            0"
  "16-bit  fused       general    256      256        128         32            2       2             2            0"

  "dtype   kind        features  key_dim  value_dim  tile_keys  block_queries  stages  d_out_stages  pairs_ahead  held_columns  dq_tile_queries  dq_stages  up_to_keys"
  "16-bit  two_kernel  plain       64       64        128        128            3       3             2            0             192              8           384"
  "16-bit  two_kernel  plain       96       96        128         96            2       2             2            0             128              6           512"
  "16-bit  two_kernel  plain      128      128        128         64            3       3             8            0             128              6           768"
  "16-bit  two_kernel  plain      192      128        128         48            3       3             2            0             128              5             0"
  "16-bit  two_kernel  plain      192      192        128         64            2       2             8            0             128              5          1024"
  "16-bit  two_kernel  plain      256      256        128         64            2       1             2            0             128              3          1280")

# The widest heads, for any number of queries. A stage holds 256 columns of a block.
kernel_table(attention_wide sm90 ROW attention::DecodeRow HEADER attention/wide/kernel.cuh
  LAUNCH attention::wide::launch_wide OPTIONS ${options} FILE decode
  NAME d@dims@/cache@cache_bits@ ROWS
  "dtype   cache_bits  key_dim  value_dim  tile_rows  block_keys  stages  values_in_keys"
  "16-bit  16          512      512        64         64          5       false"
  "16-bit  16          576      512        64         64          5       true"
  "16-bit   8          576      512        64         64          5       true")

# Here the general kernels serve dropout too.
kernel_table(attention_forward sm80 ROW attention::ForwardRow HEADER attention/forward/sm80/launch.cuh
  LAUNCH attention::sm80::launch_forward OPTIONS ${options} FILE forward
  NAME d@dims@/@features@/@kind@_@tile_queries@x@block_keys@ ROWS
  "dtype   kind    features  key_dim  value_dim  tile_queries  block_keys  warps"
  "16-bit  tiled   plain       64       64        128           128         4"
  "16-bit  tiled   plain      128      128        128            64         4"
  "16-bit  tiled   plain      256      256         64            32         4"
  "16-bit  tiled   general     64       64         64            32         4"
  "16-bit  tiled   general    128      128         64            32         4"
  "16-bit  tiled   general    256      256         64            32         4"
  "16-bit  decode  general     64       64         64            32         4"
  "16-bit  decode  general    128      128         64            32         4"
  "16-bit  decode  general    256      256         64            32         4")

kernel_table(attention_backward sm80 ROW attention::BackwardRow HEADER attention/backward/sm80/launch.cuh
  LAUNCH attention::sm80::launch_backward OPTIONS ${options} FILE backward
  NAME d@dims@/@features@/@kind@_@tile_keys@x@block_queries@ ROWS
  "dtype   kind   features  key_dim  value_dim  tile_keys  block_queries  warps  strip_queries"
  "16-bit  fused  plain       64       64        128         64            4      16"
  "16-bit  fused  plain      128      128        128         64            8      32"
  "16-bit  fused  plain      256      256         64         32            4      16"
  "16-bit  fused  general     64       64        128         64            8      16"
  "16-bit  fused  general    128      128         64         64            4      16"
  "16-bit  fused  general    256      256         64         16            4      16")

# The forward pass in FP8. At dimension 128 the softmax takes longer than the products, so a third consumer pays.
kernel_table(attention_fp8 sm90 ROW attention::ForwardRow HEADER attention/forward/fp8/launch.cuh
  LAUNCH attention::fp8::launch_forward OPTIONS ${options} FILE fp8
  NAME d@dims@/@tile_queries@x@block_keys@ ROWS
  "dtype   kind  features  key_dim  value_dim  tile_queries  block_keys  stages  speed  from_keys"
  "16-bit  fp8   plain      128      128        192            96         4       110   1024"
  "16-bit  fp8   plain      128      128        128           128         4       100      0"
  "16-bit  fp8   plain      256      256        128           128         2       100      0")
