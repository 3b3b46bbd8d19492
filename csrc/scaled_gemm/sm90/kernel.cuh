// The block-scaled grouped GEMM for Hopper: one persistent, warp-specialised kernel for the product and for
// wgrad. A cluster of two CTAs works on one tile, each CTA on half of its columns.
//
//   role          who                 does                             waits for
//   scheduler     warp 2 of CTA 0,    claims a work index, and puts    CTA 0's value loader to begin the
//                 one thread          its tile in both CTAs' queues    tile before (next_tile_wanted)
//   value loader  warp 0              fills the stages with TMA        both CTAs' consumers to release a
//   scale loader  warp 1              adds their scales with cp.async  stage (pipeline)
//   consumers     the warpgroups      sum and write their rows of      both value loaders' copies (pipeline),
//                 from 1 on           every tile                       and its scale loader's (has_scales)
//   zeroing       warp 3              zeroes the rows of no group      nobody
//
// If the result is quantised, each consumer warp also waits for the same warp of the other CTA (mailboxes).
//
// All first wait for group_starts_kernel. The loaders also wait for the scheduler to name each tile
// (queue), and the consumers learn of it in its first stage. Each output is summed by one thread in a fixed order, whichever cluster claims its tile.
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
    if (params.experiment & 32 && !params.is_wgrad && nth_tile > 0) {
      auto prefetch = [&](const void* data, int64_t row, int rows) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(data) + row * params.k), "r"(rows * params.k));
      };
      if (tile.n_tile == 0) prefetch(params.lhs, tile.first_row, tile.rows);
      if (C::kFeatures == Features::kPlain && tile.first_row == starts.row_starts[tile.group]) prefetch(params.rhs, int64_t{tile.group} * params.n + tile.n_tile * 256, smaller(256, params.n - tile.n_tile * 256));
    }
    shared.next_tile_wanted.wait(nth_tile % 2);
    work_index = atomicAdd(starts.next_work_index, 1);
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
    const Work work = mainloop.wait().work;
    const int rows = warp_uniform(work.rows), steps = warp_uniform(work.steps);
    auto finish_last = [&] {
      if (kFinishesLate && unfinished.rows > 0) finish(sum, params, shared, unfinished, finished++);
    };
    if (rows > consumer * kRowUnit) {
      mainloop.template step</*IsFirst=*/true>(sum, finish_last);
#pragma unroll 1
      for (int left = steps - 1; left > 0; --left) {
        mainloop.wait();
        mainloop.template step</*IsFirst=*/false>(sum, [] {});
      }
      unfinished = work;
      if (!kFinishesLate) finish(sum, params, shared, work, finished++);
    } else {
      if (rows > 0) mainloop.release();
      finish_last();
      if (rows == 0) return;
      unfinished.rows = 0;
#pragma unroll 1
      for (int left = steps - 1; left > 0; --left) mainloop.wait(), mainloop.release();
    }
  }
}

template <class C>
__global__ void __cluster_dims__(kClusterCtas) __launch_bounds__(C::kThreads, 1)
    scaled_gemm_kernel(const __grid_constant__ Params params, const __grid_constant__ grouped::Schedule schedule,
                       const __grid_constant__ Maps<C> maps) {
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
    shared.next_tile_wanted.init(1);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  asm volatile("griddepcontrol.wait;" ::: "memory");  // For group_starts_kernel.

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp == kValueWarp) {
      auto& last = load_tiles(shared, [&](const Tile& tile, Cursor<C>& cursor) {
        if (cute::block_rank_in_cluster() == 0 && cute::elect_one_sync()) shared.next_tile_wanted.arrive();
        load_values(params, maps, tile, cursor);
      });
      last.work.rows = 0;
      last.pipeline.commit_by_warp(0);
    } else if (warp == kScaleWarp) {
      load_tiles(shared, [&](const Tile& tile, Cursor<C>& cursor) { load_scales(params, tile, cursor); });
    } else if (warp == kSchedulerWarp) {
      if (cute::block_rank_in_cluster() == 0 && cute::elect_one_sync())
        schedule_tiles(params, schedule, starts, shared);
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
