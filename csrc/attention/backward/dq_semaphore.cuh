// Makes dQ reproducible, by fixing the order in which the tiles add to its accumulator.
#pragma once

#include <climits>
#include <cuda/atomic>

#include "arch/fragment.cuh"
#include "attention/workspace.h"

namespace jfa::attention {

// Orders this thread's later TMA additions after what it has seen of global memory.
__device__ inline void fence_global_for_tma() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

// Waits until this thread's TMA additions are in memory, apart from the `Later` most recent ones.
template <int Later>
__device__ void wait_for_tma_additions() {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(Later) : "memory");
#endif
}

// Tile n of a head adds to a query's dQ only after tile n - 1 has. Every tile walks from the last slot down
// to the first, and publishes its progress as the number of slots that it will not add to again. A tile may
// skip slots, so it publishes no progress that it has not first seen in the tile before.
//
// This cannot deadlock. Tiles are claimed in order, so tile n - 1 is already running, and it waits only for
// earlier tiles in turn.
//
// Each of the `Adders` warps that add for a tile has a counter of its own. All methods are for a whole warp.
template <int Adders>
class DqSemaphore {
 public:
  static_assert(Adders <= BackwardWorkspace::kMaxDqAdders);

  __device__ DqSemaphore(const Problem& problem, const BackwardSchedule& schedule,
                         const BackwardWorkspace& workspace, const Tile& tile, int adder)
      : counters_(workspace.dq_semaphores +
                  (int64_t{schedule.head_of(problem, tile)} * schedule.positions + tile.position) * Adders),
        slots_from_query_0_(slot_count(problem.queries) - tile.slot_shift),
        adder_(adder),
        seen_(tile.position > 0 ? 0 : INT_MAX) {}

  __device__ void wait_to_add_from(int first_query) { wait_for(slots_from_query_0_ - first_query); }

  // Says that this warp has added to all queries from `first_query` on. Call it a step late, when those
  // additions are in memory anyway; `Later` counts the TMA additions issued since, which it need not wait
  // for.
  template <int Later = 0>
  __device__ void announce_added_from(int first_query) const {
    announce<Later>(slots_from_query_0_ - first_query);
  }

  __device__ void finish() {
    wait_for(INT_MAX);
    announce<0>(INT_MAX);
  }

 private:
  using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

  __device__ void wait_for(int progress) {
    if (seen_ >= progress) return;
    // The whole warp loops together; otherwise ptxas takes the loop around this one for divergent.
    const Counter theirs(counters_[lane_index() % Adders - Adders]);
    do {
      seen_ = __reduce_min_sync(kWholeWarp, theirs.load(cuda::memory_order_acquire));
    } while (seen_ < progress);
    __syncwarp();
    fence_global_for_tma();
  }

  template <int Later>
  __device__ void announce(int progress) const {
    wait_for_tma_additions<Later>();
    __syncwarp();
    if (lane_index() == 0) Counter(counters_[adder_]).store(progress, cuda::memory_order_release);
  }

  int* counters_;
  int slots_from_query_0_, adder_;
  int seen_;  // The progress of the tile before, when last read.
};

}  // namespace jfa::attention
