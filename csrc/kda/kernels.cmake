# KDA's kernels. rows.h explains the columns, and plan.h chooses among the rows.
#
# A scan keeps 16 columns of the state in each warp's registers, and a chunk's operands in shared memory.
# Neither has room for a dimension above 128.
set(options --ftz=true)

kernel_table(kda_forward sm90 ROW kda::ForwardRow HEADER kda/sm90/launch.cuh
  LAUNCH kda::sm90::launch_forward OPTIONS ${options} NAME d@key_dim@ ROWS
  "dtype   key_dim"
  "16-bit   64"
  "16-bit  128")

kernel_table(kda_backward sm90 ROW kda::BackwardRow HEADER kda/sm90/launch.cuh
  LAUNCH kda::sm90::launch_backward OPTIONS ${options} NAME d@key_dim@ ROWS
  "dtype   key_dim"
  "16-bit   64"
  "16-bit  128")

kernel_table(kda_forward sm80 ROW kda::ForwardRow HEADER kda/sm80/launch.cuh
  LAUNCH kda::sm80::launch_forward OPTIONS ${options} NAME d@key_dim@ ROWS
  "dtype   key_dim"
  "16-bit   64"
  "16-bit  128")

kernel_table(kda_backward sm80 ROW kda::BackwardRow HEADER kda/sm80/launch.cuh
  LAUNCH kda::sm80::launch_backward OPTIONS ${options} NAME d@key_dim@ ROWS
  "dtype   key_dim"
  "16-bit   64"
  "16-bit  128")

# From about 13 tokens on, arithmetic outweighs the state's traffic, and the chunks' kernels are faster.
kernel_table(kda_decode sm80 ALSO_FOR_HOPPER ROW kda::DecodeRow HEADER kda/sm80/decode.cuh
  LAUNCH kda::sm80::launch_decode OPTIONS ${options} NAME d@key_dim@ ROWS
  "dtype   key_dim  cta_values  max_tokens"
  "16-bit   64      64          12"
  "16-bit  128      64          12")

kernel_table(kda_convolution sm80 ALSO_FOR_HOPPER ROW kda::ConvolutionRow HEADER kda/layer/convolution.cuh
  LAUNCH kda::launch_convolution OPTIONS ${options} NAME @taps@ ROWS
  "dtype   taps"
  "16-bit  4")
