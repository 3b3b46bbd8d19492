// The grouped product for Hopper: one persistent kernel for the forward pass and both gradients.
//
//   scheduler   one thread a cluster   draws a ticket and tells both blocks which tile it stands for
//   loader      one warp a block       keeps the ring of stages full with TMA
//   consumers   two warpgroups         take alternate tiles: one multiplies while the other finishes
//   storers     a warp for each        take the finished rows to global memory with TMA
//
// Tiles differ in cost, which is why tickets are drawn and not dealt out. Each tile is summed by one
// warpgroup in a fixed order, so the results do not depend on who draws what.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "grouped_gemm/plan.cuh"
#include "grouped_gemm/sm90/epilogue.cuh"
#include "grouped_gemm/sm90/mainloop.cuh"
#include "grouped_gemm/sm90/stores.cuh"

namespace jfa::grouped::sm90 {

template <class C>
__device__ __forceinline__ void schedule_tiles(const Schedule& schedule, const Plan& plan,
                                               Shared<C>& shared) {
  int ticket = blockIdx.x / kClusterBlocks;
  for (uint32_t turn = 0;; ++turn) {
    const Tile tile =
        C::kOuter ? schedule.outer_product_tile(plan, ticket) : schedule.product_tile(plan, ticket);
    shared.queue.publish(turn, tile);
    if (tile.rows == 0) return;
    // Only one tile ahead of the loader, so that tiles with neighbouring tickets run together and meet in L2.
    shared.next_tile_wanted.wait(turn % 2);
    ticket = atomicAdd(plan.tickets_drawn, 1);
  }
}

template <class C>
__device__ __forceinline__ void load_tiles(const Params& params, const Loads<C>& loads, Shared<C>& shared) {
  uint32_t item = 0;
  for (uint32_t turn = 0;; ++turn) {
    const Tile tile = shared.queue.read(turn);
    if (tile.rows == 0) return;
    if (cute::block_rank_in_cluster() == 0 && cute::elect_one_sync()) shared.next_tile_wanted.arrive();
    const Panels panels(params, tile);
    const int steps = count_steps(tile);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++item) {
      if (cute::elect_one_sync()) {
        uint64_t* barrier = shared.ring.acquire_for_copy(item, count_stage_bytes<C>(tile));
        loads.start(shared.stages[shared.ring.stage(item)], barrier, tile, panels, step);
      }
      __syncwarp();
    }
  }
}

template <class C>
__device__ __forceinline__ void compute_tiles(const Params& params, Shared<C>& shared, int consumer) {
  Epilogue<C> epilogue(params, shared, consumer);
  uint32_t item = 0;
  for (uint32_t turn = 0;; ++turn) {
    const Tile tile = shared.queue.read(turn);
    if (tile.rows == 0) return;
    if (turn % kConsumers == consumer) {
      epilogue.prepare(tile);
      // Waits for the other consumer's turn before this one. A new barrier lets the very first turn through.
      shared.tensor_cores_free[consumer].wait((turn - 1) / kConsumers % 2);
      // WGMMA's shape is part of the instruction, so each height has its own code. That includes the
      // epilogue: when sums of different lengths meet in shared code, ptxas spills them or serialises every
      // WGMMA.
      as_constant<1, C::kHeights>(divide_up(tile.rows, C::kRowUnit), [&](auto units) {
        Sums<units * C::kRowUnit> sums;
        sum_tile(sums, shared, consumer, tile, item);
        epilogue.write(sums, tile);
      });
    }
    item += count_steps(tile);
  }
}

template <class C>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Params params, const __grid_constant__ Schedule schedule,
                        const __grid_constant__ Loads<C> loads, const __grid_constant__ Stores<C> stores) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(shared_bytes);
  const Plan plan(params.plan, params.groups);

  if (threadIdx.x == 0) {
    // Both blocks write into each stage, so both must release it.
    shared.ring.init(kClusterBlocks * kWarpgroupWarps);
    for (auto& ring : shared.staging_rings) ring.init(1, kWarpgroupWarps);
    shared.queue.init();
    shared.next_tile_wanted.init(1);
    for (auto& barrier : shared.tensor_cores_free) barrier.init(kWarpgroupWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  asm volatile("griddepcontrol.wait;" ::: "memory");  // For the plan.

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp == 0) {
      load_tiles(params, loads, shared);
    } else if (warp > 1) {
      store_tiles(params, stores, shared, warp - 2);
    } else if (cute::block_rank_in_cluster() == 0) {
      if (cute::elect_one_sync()) schedule_tiles(schedule, plan, shared);
    } else if constexpr (!C::kOuter) {
      // The other block has no scheduler, and so a warp to spare.
      zero_ungrouped_rows(params, plan, blockIdx.x / kClusterBlocks * kWarpThreads + lane_index(),
                          gridDim.x / kClusterBlocks * kWarpThreads);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
    compute_tiles(params, shared, warp / kWarpgroupWarps - 1);
  }

  // A block's shared memory must outlive the other's last signal to it.
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

template <class C>
cudaError_t launch_grouped_gemm(const Params& params, cudaStream_t stream) {
  static_assert(sizeof(Shared<C>) <= kMaxSharedBytes);
  int multiprocessors;
  JFA_RETURN_IF_ERROR(count_multiprocessors(multiprocessors));
  Loads<C> loads;
  JFA_RETURN_IF_ERROR(loads.describe(params));
  Stores<C> stores;
  JFA_RETURN_IF_ERROR(stores.describe(params));
  const int clusters = multiprocessors / kClusterBlocks;
  Schedule schedule{
      .groups = params.groups,
      .strips = divide_up(params.n, kClusterBlocks * Panels::block_columns(params.activation)),
      .k = params.k,
      .max_rows = C::kMaxRows,
      .row_unit = C::kRowUnit,
      .max_band = 12,
  };
  schedule.spread_over(clusters, C::kOuter, params.m);

  JFA_RETURN_IF_ERROR(launch(plan_kernel, {.ctas = 1, .threads = kWarpThreads}, stream, params.group_sizes,
                             params.m, schedule, clusters, Plan(params.plan, params.groups)));
  const LaunchShape shape{
      .ctas = clusters * kClusterBlocks,
      .threads = kThreads,
      .shared_bytes = sizeof(Shared<C>),
      .overlaps_previous = true,
  };
  return launch(grouped_gemm_kernel<C>, shape, stream, params, schedule, loads, stores);
}

}  // namespace jfa::grouped::sm90
