# The kernels around the expert layer's products. rows.h explains the columns, and plan.h chooses among the rows.
# All are bound by memory or by their launch, so Hopper runs the sm80 family's too, except to overlap two launches.

kernel_table(experts_top_k sm80 ALSO_FOR_HOPPER ROW experts::TopKRow HEADER experts/sm80/top_k.cuh
  LAUNCH experts::sm80::launch_top_k NAME e@most_experts@ ROWS
  "dtype    most_experts"
  "float32    64"
  "float32   128"
  "float32   256"
  "float32  1024")

kernel_table(experts_sort sm80 ALSO_FOR_HOPPER ROW experts::SortRow HEADER experts/sm80/sort.cuh
  LAUNCH experts::sm80::launch_sort NAME counting ROWS
  "dtype"
  "int32")

kernel_table(experts_move sm80 ALSO_FOR_HOPPER ROW experts::MoveRow HEADER experts/sm80/move.cuh
  LAUNCH experts::sm80::launch_move NAME @direction@_@terms@ ROWS
  "dtype   direction  terms"
  "16-bit  dispatch   4"
  "16-bit  combine    2"
  "16-bit  combine    4"
  "16-bit  combine    8")

set(decode_rows
  "dtype   weight_bits  tile_n"
  "16-bit  16            64"
  "16-bit  16           128")
# A stage takes 19 KB. Narrow tiles gain nothing from more than three.
set(decode_8bit_rows
  "dtype   weight_bits  tile_n  stages"
  "16-bit  8            128     3"
  "16-bit  8            256     5")
foreach(family IN ITEMS sm90 sm80)
  kernel_table(experts_decode ${family} ROW experts::DecodeRow HEADER experts/decode.cuh
    LAUNCH experts::launch_decode NAME n@tile_n@ ROWS ${decode_rows})
  kernel_table(experts_decode_8bit ${family} ROW experts::DecodeRow HEADER experts/decode_8bit.cuh
    LAUNCH experts::launch_decode_8bit NAME n@tile_n@ ROWS ${decode_8bit_rows})
endforeach()
