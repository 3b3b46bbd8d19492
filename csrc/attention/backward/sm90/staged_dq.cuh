// A consumer's share of dQ on its way to the accumulator. The consumer leaves it in shared memory, and a
// spare warp adds it with TMA. Atomic additions from registers would hold up the consumer's next use of
// memory.
#pragma once

#include "attention/backward/dq_semaphore.cuh"
#include "attention/sm90/frame.cuh"

namespace jfa::attention::sm90 {

// It holds DqAccumulator's pieces in the order PieceOrder::kByThread, one slice for each warp and panel.
template <int Queries, int Panels>
class StagedDq {
 public:
  __device__ void init() { pipeline_.init(1, kWarpgroupWarps); }

  __device__ __forceinline__ void leave(uint32_t step, int warp_in_consumer,
                                        const Fragment<Queries> (&share)[Panels]) {
    pipeline_.acquire(step);
#pragma unroll
    for (int panel = 0; panel < Panels; ++panel) {
#pragma unroll
      for (int j = 0; j < Queries / 8; ++j) {
        const float* piece = share[panel].values + 4 * j;
        pieces_[panel * kWarpgroupWarps + warp_in_consumer][j][lane_index()] = {piece[0], piece[1], piece[2],
                                                                                piece[3]};
      }
    }
    pipeline_.commit_by_warp(step);
  }

  // By the adder warp, at an address() of DqAccumulator. Only the first `slices` lie within the head.
  __device__ void add(uint32_t step, float* to, int64_t slice_stride, int slices) {
    pipeline_.wait(step);
    cutlass::arch::fence_view_async_shared();
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int slice = 0; slice < Panels * kWarpgroupWarps; ++slice) {
        if (slice >= slices) break;
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                         to + slice * slice_stride),
                     "r"(cute::cast_smem_ptr_to_uint(pieces_[slice])), "n"(sizeof(pieces_[0]))
                     : "memory");
      }
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();  // Until TMA has read it; it may not be in global memory yet.
    pipeline_.release(step);
  }

 private:
  float4 pieces_[Panels * kWarpgroupWarps][Queries / 8][kWarpThreads];
  Pipeline<1> pipeline_;
};

}  // namespace jfa::attention::sm90
