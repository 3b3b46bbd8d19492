// Quantises SwiGLU's result in the epilogue. A CTA has 64 of a block's 128 columns and its partner in the
// cluster the others, so each warp trades its rows' largest values with the same warp there.
#pragma once

#include "scaled_gemm/sm90/cast_block.cuh"
#include "scaled_gemm/sm90/config.cuh"
#include "scaled_gemm/sm90/predicated.cuh"

namespace jfa::scaled::sm90 {

// Both warps number their trades 0, 1, 2, ... Neither can begin trade n + 2 before the other has ended trade
// n.
template <class C>
__device__ __forceinline__ uint32_t trade_with_partner(Shared<C>& shared, uint32_t trade, uint32_t value) {
  // ptxas must see that the warp waits as one, or it keeps the mainloop's state in ordinary registers.
  Mailbox& box = shared.mailboxes[warp_index() - kWarpgroupWarps][trade % 2];
  uint32_t& own = box.values[lane_index()];
  box.full.arrive_and_expect_tx(sizeof(box.values), cute::block_rank_in_cluster(), lane_index() == 0);
  cute::store_shared_remote(value, cute::cast_smem_ptr_to_uint(&own), cute::cast_smem_ptr_to_uint(&box.full),
                            cute::block_rank_in_cluster() ^ 1);
  box.full.wait(trade / 2 % 2);
  return own;
}

// By a whole warp. `first_row` and `first_column` are the thread's own, and `rows` count from there.
template <class C>
__device__ __forceinline__ void cast_panel(const Fragment<kPanelColumns>& panel, const Params& p,
                                           Shared<C>& shared, uint32_t trade, int first_row, int rows,
                                           int first_column) {
  using Element = typename C::Element;
  constexpr auto larger = larger_pair<Element>;
  // Rounded to 16 bits first, so that a cast of its own would give the same bits.
  PackedFragment<Element, kPanelColumns> rounded;
  rounded.assign(panel);
  uint32_t of_row[2] = {};
#pragma unroll
  for (int i = 0; i < kPanelColumns / 4; ++i) of_row[i % 2] = larger(of_row[i % 2], rounded.words[i]);
  uint32_t pair = larger_of_each<Element>(of_row[0], of_row[1]);
  pair = larger(pair, __shfl_xor_sync(kWholeWarp, pair, 1));
  pair = larger(pair, __shfl_xor_sync(kWholeWarp, pair, 2));
  pair = larger(pair, trade_with_partner(shared, trade, pair));

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float scale = e4m3::scale_for(fabsf(value_of<Element>(pair, r))), inverse = e4m3::inverse_of(scale);
    const int64_t row = first_row + 8 * r;
    const bool exists = 8 * r < rows;
    store_if(exists && first_column % kBlock == 0,
             p.cast_out.scales + first_column / kBlock * int64_t{p.m} + row, scale);
#pragma unroll
    for (int run = 0; run < kPanelColumns / kColumnUnit; ++run) {
      auto x = [&](int i) {
        return value_of<Element>(rounded.words[run * kRun + i / 2 * 2 + r], i % 2) * inverse;
      };
      store_if(exists, p.cast_out.values + row * p.n + first_column + run * kColumnUnit,
               uint2{e4m3::pack(x(0), x(1), x(2), x(3)), e4m3::pack(x(4), x(5), x(6), x(7))});
    }
  }
}

}  // namespace jfa::scaled::sm90
