// Zeroes and converts dQ's accumulator while the fused kernel runs, as far as DqUpkeep allows. Two counters
// for each head keep its three phases in order: zeroing, adding and converting.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include <cuda/atomic>

#include "attention/backward/dq_accumulator.cuh"
#include "attention/backward/dq_semaphore.cuh"

namespace jfa::attention::sm90 {

template <class Element, int Dim>
struct DqKeeper {
  const BackwardParams& params;
  const BackwardSchedule& schedule;
  const DqUpkeep& upkeep;
  const BackwardWorkspace& workspace;

  // By the adder warp. Each tile of a head zeroes an equal share of a head that comes later.
  __device__ void zero_ahead_of(const Tile& tile) const {
    const Problem& problem = params.problem;
    const int head = schedule.head_of(problem, tile) + upkeep.zeroed_heads.begin;
    if (head >= upkeep.zeroed_heads.end) return;
    const int slots = slot_count(problem.queries), share = divide_up(slots - kSlotMargin, schedule.positions);
    const int first = kSlotMargin + tile.position * share, count = min(share, slots - first);
    const int query_heads = tile.query_heads.size();
    accumulator().zero_slots(int64_t{head} * query_heads, query_heads, first, count);
    count_tile(workspace.tiles_zeroed[head]);
  }

  // By the scheduler, before any other role sees the tile.
  __device__ void wait_until_zeroed(const Tile& tile) const {
    const int head = schedule.head_of(params.problem, tile);
    if (upkeep.zeroed_heads.contains(head)) wait_for_all_tiles(workspace.tiles_zeroed[head]);
  }

  // By the adder warp, after the tile's last addition.
  __device__ void announce_added(const Tile& tile) const {
    wait_for_tma_additions<0>();
    count_tile(workspace.tiles_added[schedule.head_of(params.problem, tile)]);
  }

  // By the converter warp, for as long as the kernel runs. Nothing waits for it, and it stops when the tiles
  // run out.
  __device__ void convert_finished_heads() const {
    const Problem& problem = params.problem;
    const unsigned spans = spans_per_head(problem.queries);
    cutlass::arch::wait_on_dependent_grids();  // The kernel before zeroes the counters.
    while (warp_uniform(Counter(*workspace.claimed_dk_tiles).load(cuda::memory_order_relaxed)) <
           schedule.order.count()) {
      const unsigned span = warp_uniform(lane_index() == 0 ? atomicAdd(workspace.claimed_spans, 1) : 0);
      const unsigned flat_head = span / spans;
      const int head = flat_head / schedule.query_heads(problem);
      if (head >= upkeep.converted_heads) return;
      wait_for_all_tiles(workspace.tiles_added[head]);
      __syncwarp();

      const int first = kSlotMargin + span % spans * kSpanSlots;
      const int end = min(first + kSpanSlots, slot_count(problem.queries));
      const int batch = flat_head / problem.heads(), head_in_batch = flat_head % problem.heads();
#pragma unroll 1
      for (int slot = first; slot < end; slot += 8) {
        accumulator().template convert<Element, Dim % 64 ? 32 : 64>(params, batch, head_in_batch, slot);
      }
    }
  }

 private:
  using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

  __device__ DqAccumulator<Dim, PieceOrder::kByThread> accumulator() const {
    return {params.problem, workspace};
  }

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
