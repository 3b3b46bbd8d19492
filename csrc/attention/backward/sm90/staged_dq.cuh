// A consumer's share of dQ on its way to the accumulator. The consumer leaves it in shared memory, and a
// spare warp adds it with TMA. Atomic additions from registers would hold up the consumer's next use of
// memory.
#pragma once

#include "attention/backward/dq_semaphore.cuh"
#include "attention/sm90/frame.cuh"

namespace jfa::attention::sm90 {

// It holds DqAccumulator's pieces in the order PieceOrder::kByThread, one slice for each warp and panel. With
// one buffer, the two consumers take turns.
template <int Queries, int Panels, int Buffers>
class StagedDq {
 public:
  __device__ void init() {
    for (auto& pipeline : pipelines_) pipeline.init(1, kWarpgroupWarps);
  }

  __device__ __forceinline__ void leave(uint32_t step, int warp, const Fragment<Queries> (&share)[Panels]) {
    const int consumer = warp / kWarpgroupWarps;
    if constexpr (Buffers == 1) {
      pipelines_[1 - consumer].acquire(step + consumer);  // The other's latest share has been read.
    } else {
      pipelines_[consumer].acquire(step);
    }
#pragma unroll
    for (int panel = 0; panel < Panels; ++panel) {
      auto& slice = pieces_[consumer % Buffers][panel * kWarpgroupWarps + warp % kWarpgroupWarps];
#pragma unroll
      for (int j = 0; j < Queries / 8; ++j) {
        const float* piece = share[panel].values + 4 * j;
        slice[j][lane_index()] = {piece[0], piece[1], piece[2], piece[3]};
      }
    }
    pipelines_[consumer].commit_by_warp(step);
  }

  // By the adder warp, at an address() of DqAccumulator. Only the first `slices` lie within the head.
  __device__ void add(uint32_t step, int consumer, float* to, int64_t slice_stride, int slices) {
    pipelines_[consumer].wait(step);
    cutlass::arch::fence_view_async_shared();
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int slice = 0; slice < Panels * kWarpgroupWarps; ++slice) {
        if (slice >= slices) break;
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                         to + slice * slice_stride),
                     "r"(cute::cast_smem_ptr_to_uint(pieces_[consumer % Buffers][slice])),
                     "n"(sizeof(pieces_[0][0]))
                     : "memory");
      }
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();  // Until TMA has read it; it may not be in global memory yet.
    pipelines_[consumer].release(step);
  }

 private:
  Pipeline<1> pipelines_[2];
  alignas(128) float4 pieces_[Buffers][Panels * kWarpgroupWarps][Queries / 8][kWarpThreads];
};

}  // namespace jfa::attention::sm90
