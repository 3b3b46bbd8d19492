// The block-scaled grouped GEMM for Hopper: one persistent, warp-specialised kernel for the product and for
// wgrad. A cluster of two CTAs works on one tile, each CTA on half of its columns.
//
//   role          who                 does                             waits for
//   scheduler     warp 2 of CTA 0,    claims a work index, and puts    CTA 0's value loader to begin the
//                 one thread          its tile in both CTAs' queues    tile before (next_tile_wanted)
//   value loader  warp 0              fills the stages with TMA        both CTAs' consumers to release a
//   scale loader  warp 1              adds their scales with cp.async  stage (pipeline)
//   consumers     the warpgroups      sum and write their rows of      the copies of its own scale loader and
//                 from 1 on           every tile                       of both value loaders (pipeline)
//   zeroing       warp 3              zeroes the rows of no group      nobody
//
// All first wait for group_starts_kernel. Loaders and consumers also wait for the scheduler to name each tile
// (queue). Each output is summed by one thread in a fixed order, whichever cluster claims its tile.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "scaled_gemm/sm90/epilogue.cuh"
#include "scaled_gemm/sm90/loads.cuh"
#include "scaled_gemm/sm90/mainloop.cuh"

namespace jfa::scaled::sm90 {

// The warps of warpgroup 0.
enum WarpRole { kValueWarp, kScaleWarp, kSchedulerWarp, kZeroingWarp };

template <class C>
__device__ __forceinline__ void schedule_tiles(const Params& params, const grouped::Schedule& schedule,
                                               const grouped::GroupStarts& starts, Shared<C>& shared) {
  int work_index = blockIdx.x / kClusterCtas;
  for (uint32_t nth_tile = 0;; ++nth_tile) {
    Tile tile;
    if (params.is_wgrad) {
      tile = schedule.wgrad_tile(starts, work_index);
    } else {
      tile = schedule.forward_tile(starts, work_index);
    }
    shared.queue.commit(nth_tile, [&](int cta) {
      Tile share = tile;
      share.n_tile = tile.n_tile * kClusterCtas + cta;
      return share;
    });
    if (tile.rows == 0) return;
    shared.next_tile_wanted.wait(nth_tile % 2);
    work_index = atomicAdd(starts.next_work_index, 1);
  }
}

// Calls f(tile, cursor) for each of the cluster's tiles. It advances the cursor by the tile's steps.
template <class C, class F>
__device__ __forceinline__ void for_each_tile(Shared<C>& shared, F f) {
  Cursor<C> cursor(shared);
  for (uint32_t nth_tile = 0;; ++nth_tile) {
    const Tile tile = shared.queue.read(nth_tile);
    if (tile.rows == 0) return;
    f(tile, cursor);
  }
}

template <class C>
__device__ __forceinline__ void load_values(const Params& params, const ValueLoads<C>& loads,
                                            Shared<C>& shared) {
  for_each_tile(shared, [&](const Tile& tile, Cursor<C>& cursor) {
    if (cute::block_rank_in_cluster() == 0 && cute::elect_one_sync()) shared.next_tile_wanted.arrive();
#pragma unroll 1
    for (int step = 0; step < count_steps(tile); ++step, cursor.advance()) {
      auto& stage = cursor.stage();
      if (params.experiment & 4 && cursor.lap) {
        stage.pipeline.acquire(cursor.lap);
        stage.pipeline.commit_by_warp(0);
      } else if (cute::elect_one_sync()) {
        loads.start(stage, stage.pipeline.acquire_for_copy(cursor.lap, loads.count_bytes(tile)), params, tile, step);
      }
      __syncwarp();
    }
  });
}

template <class C>
__device__ __forceinline__ void load_scales(const Params& params, Shared<C>& shared) {
  for_each_tile(shared, [&](const Tile& tile, Cursor<C>& cursor) {
    ScaleLoads<C> loads(params, tile);
#pragma unroll 1
    for (int step = 0; step < count_steps(tile); ++step, cursor.advance()) {
      auto& stage = cursor.stage();
      stage.pipeline.acquire(cursor.lap);
      if (!(params.experiment & 8) || !cursor.lap) loads.start(stage);
      cutlass::arch::cpasync_barrier_arrive_noinc(stage.pipeline.full_barrier(cursor.lap));
    }
  });
}

template <class C>
__device__ __forceinline__ void consume_tiles(const Params& params, const Stores& stores, Shared<C>& shared, int consumer) {
  const bool ordered = params.experiment & 16;
  if (ordered) PingPong<C::kConsumers>::begin(consumer);
  for_each_tile(shared, [&](const Tile& tile, Cursor<C>& cursor) {
    const int subtiles_down = divide_up(larger(tile.rows - consumer * kRowUnit, 0), C::kConsumers * kRowUnit);
    Sums<C> sums{};
    grouped::as_constant<0, C::kDown>(subtiles_down, [&](auto down) {
      if (ordered) run_mainloop<C, down, true>(sums, shared, consumer, cursor, count_steps(tile));
      else run_mainloop<C, down, false>(sums, shared, consumer, cursor, count_steps(tile));
    });
    const int row = threadIdx.x % kWarpgroupThreads / kWarpThreads * kWarpRows + fragment_row(0);
#pragma unroll
    for (int down = 0; down < C::kDown; ++down) {
      if (down >= subtiles_down) break;
#pragma unroll
      for (int across = 0; across < C::kAcross; ++across) {
        finish<C>(sums[down][across], params, stores, shared.staging[C::kStagesOut ? threadIdx.x / kWarpThreads - kWarpgroupWarps : 0], tile, panels_of<C>(params, tile, across),
               row_unit_of<C>(consumer, down) * kRowUnit + row);
      }
    }
  });
  if (ordered) PingPong<C::kConsumers>::end(consumer);
  if (C::kStagesOut) cute::tma_store_wait<0>();
}

template <class C>
__global__ void __cluster_dims__(kClusterCtas) __launch_bounds__(C::kThreads, 1)
    scaled_gemm_kernel(const __grid_constant__ Params params, const __grid_constant__ grouped::Schedule schedule,
                       const __grid_constant__ ValueLoads<C> loads, const __grid_constant__ Stores stores) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  const grouped::GroupStarts starts(params.group_starts, params.groups);

  if (threadIdx.x == 0) {
    // Both CTAs write into each stage, so both must release it.
    for (auto& stage : shared.stages) stage.pipeline.init(kClusterCtas * C::kConsumers * kWarpgroupWarps, 1 + kWarpThreads);
    shared.queue.init();
    shared.next_tile_wanted.init(1);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  asm volatile("griddepcontrol.wait;" ::: "memory");  // For group_starts_kernel.

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp == kValueWarp) {
      load_values(params, loads, shared);
    } else if (warp == kScaleWarp) {
      load_scales(params, shared);
    } else if (warp == kSchedulerWarp) {
      if (cute::block_rank_in_cluster() == 0 && cute::elect_one_sync())
        schedule_tiles(params, schedule, starts, shared);
    } else if (!params.is_wgrad) {
      grouped::zero_ungrouped_rows(params, starts, blockIdx.x * kWarpThreads + lane_index(),
                                   gridDim.x * kWarpThreads);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
    consume_tiles(params, stores, shared, warp / kWarpgroupWarps - 1);
  }

  // A CTA's shared memory must outlive the other's last signal to it.
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

}  // namespace jfa::scaled::sm90
