// The block-scaled grouped GEMM for Hopper: one persistent, warp-specialised kernel for the product and for
// wgrad. A cluster of two CTAs works on one tile, each CTA on half of its columns.
//
//   role          who                 does                             waits for
//   scheduler     warp 2 of CTA 0     claims tiles, and puts them in   CTA 0's value loader to begin the
//                                     both CTAs' queues                claim before (next_claim_wanted)
//   value loader  warp 0              fills the stages with TMA        both CTAs' consumers to release a
//   scale loader  warp 1              adds their scales with cp.async  stage (pipeline)
//   consumers     the warpgroups      sum and write their rows of      both value loaders' copies (pipeline),
//                 from 1 on           every tile                       and its scale loader's (has_scales)
//   zeroing       warp 3              zeroes the rows of no group      nobody
//
// If the result is quantised, each consumer warp also waits for the same warp of the other CTA (mailboxes).
//
// All first wait for group_starts_kernel. The loaders also wait for the scheduler to name each tile
// (queue), and the consumers learn of it in its first stage. Each output is summed by one thread in a fixed
// order, whichever cluster claims its tile.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "scaled_gemm/sm90/epilogue.cuh"
#include "scaled_gemm/sm90/loads.cuh"
#include "scaled_gemm/sm90/mainloop.cuh"

namespace jfa::scaled::sm90 {

// The warps of warpgroup 0.
enum WarpRole { kValueWarp, kScaleWarp, kSchedulerWarp, kZeroingWarp };

// By a whole warp. Locating a tile takes longer than multiplying a shallow one, so a claim may be for
// several, which as many lanes locate side by side.
template <class C>
__device__ __forceinline__ void schedule_tiles(const Params& params, const grouped::Schedule& schedule,
                                               const grouped::GroupStarts& starts, int claim_tiles,
                                               Shared<C>& shared) {
  const int lane = lane_index();
  int claim = blockIdx.x / kClusterCtas;
  for (uint32_t nth_claim = 0;; ++nth_claim) {
    const int work_index = claim * claim_tiles + smaller(lane, claim_tiles - 1);
    const Tile tile =
        params.is_wgrad ? schedule.wgrad_tile(starts, work_index) : schedule.forward_tile(starts, work_index);
    const int tiles = __popc(__ballot_sync(kWholeWarp, lane < claim_tiles && tile.rows > 0));
    if (lane < claim_tiles && lane <= tiles) {
      shared.queue.commit(nth_claim * claim_tiles + lane, [&](int cta) {
        Tile share = tile;
        share.n_tile = tile.n_tile * kClusterCtas + cta;
        return share;
      });
    }
    if (tiles < claim_tiles) return;
    shared.next_claim_wanted.wait(nth_claim % 2);
    claim = warp_uniform(lane == 0 ? atomicAdd(starts.next_work_index, 1) : 0);
  }
}

// Calls load(tile, cursor) for each of the cluster's tiles. Returns the stage that follows, once it is free.
template <class C, class Load>
__device__ __forceinline__ auto& load_tiles(Shared<C>& shared, Load load) {
  Cursor<C> cursor(shared);
  for (uint32_t nth_tile = 0;; ++nth_tile) {
    const Tile tile = shared.queue.read(nth_tile);
    if (tile.rows == 0) break;
    load(tile, cursor);
  }
  cursor.stage().pipeline.acquire(cursor.lap);
  return cursor.stage();
}

// A subtile is finished under the first WGMMAs of the next, unless the epilogue needs their registers.
template <class C>
__device__ __forceinline__ void consume_tiles(const Params& params, Shared<C>& shared, int consumer) {
  constexpr bool kFinishesLate = C::kFeatures != Features::kGeneral;
  Mainloop<C> mainloop(shared, consumer);
  Subtile sum{};
  Work unfinished{};  // None if it has no rows.
  uint32_t finished = 0;
  while (true) {
    const Work& work = mainloop.wait().work;  // It lasts until the stage is released.
    int steps;
    auto change_tiles = [&] {
      if (kFinishesLate && unfinished.rows > 0) finish(sum, params, shared, unfinished, finished++);
      unfinished = work;
      steps = warp_uniform(work.steps);
    };
    if (warp_uniform(work.rows) > consumer * kRowUnit) {
      mainloop.template step</*IsFirst=*/true>(sum, change_tiles);
#pragma unroll 1
      while (--steps > 0) {
        mainloop.wait();
        mainloop.template step</*IsFirst=*/false>(sum, [] {});
      }
      if (!kFinishesLate) finish(sum, params, shared, unfinished, finished++);
    } else {
      change_tiles();
      if (warp_uniform(unfinished.rows) == 0) return;
      unfinished.rows = 0;
      mainloop.release();
#pragma unroll 1
      while (--steps > 0) mainloop.wait(), mainloop.release();
    }
  }
}

template <class C>
__global__ void __cluster_dims__(kClusterCtas) __launch_bounds__(C::kThreads, 1)
    scaled_gemm_kernel(const __grid_constant__ Params params,
                       const __grid_constant__ grouped::Schedule schedule,
                       const __grid_constant__ Maps<C> maps, const int claim_tiles) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  const grouped::GroupStarts starts(params.group_starts, params.groups);

  if (threadIdx.x == 0) {
    // Both CTAs write into each stage, so both must release it.
    for (auto& stage : shared.stages) {
      stage.pipeline.init(kClusterCtas * C::kConsumers * kWarpgroupWarps);
      stage.has_scales.init(kWarpThreads);
    }
    for (auto& boxes : shared.mailboxes) boxes[0].full.init(1), boxes[1].full.init(1);
    shared.queue.init();
    shared.next_claim_wanted.init(1);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  asm volatile("griddepcontrol.wait;" ::: "memory");  // For group_starts_kernel.

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp == kValueWarp) {
      int left_in_claim = 0;
      auto& last = load_tiles(shared, [&](const Tile& tile, Cursor<C>& cursor) {
        const bool begins_claim = left_in_claim == 0;
        left_in_claim = (begins_claim ? claim_tiles : left_in_claim) - 1;
        if (begins_claim && cute::block_rank_in_cluster() == 0 && cute::elect_one_sync())
          shared.next_claim_wanted.arrive();
        load_values(params, maps, tile, cursor);
      });
      last.work = Work{};
      last.pipeline.commit_by_warp(0);
    } else if (warp == kScaleWarp) {
      load_tiles(shared, [&](const Tile& tile, Cursor<C>& cursor) { load_scales(params, tile, cursor); });
    } else if (warp == kSchedulerWarp) {
      if (cute::block_rank_in_cluster() == 0) schedule_tiles(params, schedule, starts, claim_tiles, shared);
    } else if (!params.is_wgrad) {
      grouped::zero_ungrouped_rows(params, starts, blockIdx.x * kWarpThreads + lane_index(),
                                   gridDim.x * kWarpThreads);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
    consume_tiles(params, shared, warp / kWarpgroupWarps - 1);
  }

  // A CTA's shared memory must outlive the other's last signal to it.
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

}  // namespace jfa::scaled::sm90
