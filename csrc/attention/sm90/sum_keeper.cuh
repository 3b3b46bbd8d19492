// Clears and rounds the sums of d_query while the backward pass runs, as far as SumUpkeep allows. Two
// counters for each head put the three in order: clearing, adding, rounding.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include <cuda/atomic>

#include "attention/addition_order.cuh"
#include "attention/query_sums.cuh"
#include "attention/schedule.h"

namespace jfa::attention::sm90 {

template <class Element, int Dim>
struct SumKeeper {
  const BackwardParams& params;
  const BackwardSchedule& schedule;
  const SumUpkeep& upkeep;
  const BackwardScratch& scratch;

  // By a warp. The tiles of a head divide the queries of the later one evenly.
  __device__ void clear_ahead_of(const Tile& tile) const {
    const Problem& problem = params.problem;
    const int head = schedule.head_of(problem, tile) + upkeep.cleared_heads.begin;
    if (head >= upkeep.cleared_heads.end) return;
    const int slots = slot_count(problem.queries), share = divide_up(slots - kSlotMargin, schedule.positions);
    const int first = kSlotMargin + tile.position * share, count = min(share, slots - first);
    const int rows = tile.members.size() * (Dim / kWarpRows);
    auto* sums = reinterpret_cast<float4*>(scratch.d_query) + (int64_t{head} * rows * slots + first) * 4;
#pragma unroll 1
    for (int row = 0; row < rows; ++row, sums += int64_t{slots} * 4) {
#pragma unroll 4
      for (int i = lane_index(); i < count * 4; i += kWarpThreads) sums[i] = {};
    }
    count_tile(scratch.tiles_cleared[head]);
  }

  // By one thread, before any other sees the tile.
  __device__ void wait_until_cleared(const Tile& tile) const {
    const int head = schedule.head_of(params.problem, tile);
    if (upkeep.cleared_heads.contains(head)) wait_for_all_tiles(scratch.tiles_cleared[head]);
  }

  // By the warp that made the tile's additions.
  __device__ void announce_added(const Tile& tile) const {
    wait_for_tma_additions<0>();
    count_tile(scratch.tiles_added[schedule.head_of(params.problem, tile)]);
  }

  // By a warp, for the length of the pass. Nothing waits for it, and it stops when the tiles run out.
  __device__ void round_finished_heads() const {
    const Problem& problem = params.problem;
    const unsigned runs = runs_per_head(problem.queries);
    cutlass::arch::wait_on_dependent_grids();  // The kernel before clears the counters.
    while (warp_uniform(Counter(*scratch.claimed_tiles).load(cuda::memory_order_relaxed)) <
           schedule.order.count()) {
      const unsigned run = warp_uniform(lane_index() == 0 ? atomicAdd(scratch.claimed_runs, 1) : 0);
      const unsigned query_head = run / runs;
      const int head = query_head / schedule.members(problem);
      if (head >= upkeep.rounded_heads) return;
      wait_for_all_tiles(scratch.tiles_added[head]);
      __syncwarp();

      const int first = kSlotMargin + run % runs * kRunSlots;
      const int end = min(first + kRunSlots, slot_count(problem.queries));
      const int batch = query_head / problem.heads(), head_in_batch = query_head % problem.heads();
#pragma unroll 1
      for (int slot = first; slot < end; slot += 8) {
        round_query_sums<Element, Dim, 64, PieceOrder::kByThread>(params, scratch, batch, head_in_batch,
                                                                  slot);
      }
    }
  }

 private:
  using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

  __device__ static void count_tile(int& tiles) {
    __syncwarp();
    if (lane_index() == 0) Counter(tiles).fetch_add(1, cuda::memory_order_release);
  }

  __device__ void wait_for_all_tiles(int& tiles) const {
    // Each load that acquires also empties the SM's L1 cache, so only the last does.
    while (Counter(tiles).load(cuda::memory_order_relaxed) < schedule.positions) __nanosleep(500);
    (void)Counter(tiles).load(cuda::memory_order_acquire);
  }
};

}  // namespace jfa::attention::sm90
