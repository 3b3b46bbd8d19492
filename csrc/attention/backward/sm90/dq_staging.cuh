// d_query sums over keys, so every tile of the backward pass has a share in it. The shares are added to a
// float32 array in L2, in the order of the registers that hold them.
#pragma once

#include "attention/backward/dq_semaphore.cuh"
#include "attention/sm90/frame.cuh"

namespace jfa::attention::sm90 {

// Adds a warp's share to `sums` straight from its registers. The warp's later use of memory queues behind
// this.
template <int Queries>
__device__ __forceinline__ void add_from_registers(float* sums, const Fragment<Queries>& share) {
  sums += lane_index() * 4;
#pragma unroll
  for (int j = 0; j < Queries / 8; ++j) {
    const float* piece = share.values + 4 * j;
    asm volatile(
        "red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + j * 4 * kWarpThreads),
        "f"(piece[0]), "f"(piece[1]), "f"(piece[2]), "f"(piece[3])
        : "memory");
  }
}

// Faster where shared memory allows: a warpgroup leaves its share here, and a spare warp adds it with TMA.
template <int Queries>
class StagedDq {
 public:
  __device__ void init() { pipeline_.init(1, kWarpgroupWarps); }

  __device__ __forceinline__ void leave(uint32_t step, int warp_in_consumer, const Fragment<Queries>& share) {
    pipeline_.acquire(step);
#pragma unroll
    for (int j = 0; j < Queries / 8; ++j) {
      const float* piece = share.values + 4 * j;
      pieces_[warp_in_consumer][j][lane_index()] = {piece[0], piece[1], piece[2], piece[3]};
    }
    pipeline_.commit_by_warp(step);
  }

  // By the spare warp. Each compute warp's part goes `warp_stride` floats further than the last.
  __device__ void add(uint32_t step, float* sums, int64_t warp_stride) {
    pipeline_.wait(step);
    cutlass::arch::fence_view_async_shared();
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int warp = 0; warp < kWarpgroupWarps; ++warp) {
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                         sums + warp * warp_stride),
                     "r"(cute::cast_smem_ptr_to_uint(pieces_[warp])), "n"(sizeof(pieces_[0]))
                     : "memory");
      }
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();  // Until it has been read, not until it has landed.
    pipeline_.release(step);
  }

 private:
  float4 pieces_[kWarpgroupWarps][Queries / 8][kWarpThreads];
  Pipeline<1> pipeline_;
};

}  // namespace jfa::attention::sm90
