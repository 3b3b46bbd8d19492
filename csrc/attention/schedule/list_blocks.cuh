// The kernels that fill in BlockLists.
#pragma once

#include "attention/schedule/pack_mask.cuh"

namespace jfa::attention {

constexpr int kListThreads = 128;

// One CTA per list, and one thread per block that the band and the segments leave to the tile.
template <class Schedule>
static __global__ void __launch_bounds__(kListThreads, 1)
    list_blocks(const __grid_constant__ Problem problem, const Schedule schedule,
                const SegmentRange* segment_ranges, const BlockLists lists) {
  cutlass::arch::launch_dependent_grids();
  cutlass::arch::wait_on_dependent_grids();
  __shared__ int kept_by_warp[kListThreads / kWarpThreads];
  Tile tile = schedule.tile(problem, segment_ranges, lists.place_of(problem, blockIdx.x));
  tile.mask_start = tile.start_in(problem.mask.blocks, problem);
  int* entries = lists.entries + blockIdx.x * lists.capacity;

  int length = 0;
  for (int first = 0; first < tile.blocks; first += kListThreads) {
    const int n = first + threadIdx.x;
    const int entry = n < tile.blocks ? make_entry(problem, schedule, tile, n) : kSkipped;
    const unsigned kept = __ballot_sync(kWholeWarp, entry != kSkipped);
    if (lane_index() == 0) kept_by_warp[threadIdx.x / kWarpThreads] = __popc(kept);
    __syncthreads();
    int place = length + __popc(kept & (1u << lane_index()) - 1);
    for (int warp = 0; warp < threadIdx.x / kWarpThreads; ++warp) place += kept_by_warp[warp];
    if (entry != kSkipped) entries[place] = entry;
    length += __syncthreads_count(entry != kSkipped);
  }
  if (threadIdx.x > 0) return;
  if (length == 0) entries[length++] = make_hidden_entry(tile, schedule.block_columns);
  entries[length] = 0;
  lists.lengths[blockIdx.x] = length;
}

// One warp per list, which counts the lists of its set that go before it. `heads_at_once` is how many of
// TileOrder's heads it takes to give every CTA a tile of one position.
static __global__ void __launch_bounds__(kListThreads)
    sort_lists(const BlockLists lists, float heads_at_once) {
  cutlass::arch::launch_dependent_grids();
  cutlass::arch::wait_on_dependent_grids();
  const unsigned list = (blockIdx.x * kListThreads + threadIdx.x) / kWarpThreads;
  if (list >= lists.sets() * lists.positions) return;
  const int position = list % lists.positions, first_list = list - position, length = lists.lengths[list];
  int rank = 0;
  unsigned total = 0;
  for (int other = lane_index(); other < lists.positions; other += kWarpThreads) {
    const int other_length = lists.lengths[first_list + other];
    rank += other_length > length || (other_length == length && other < position);
    total += other_length;
  }
  rank = __reduce_add_sync(kWholeWarp, rank);
  total = __reduce_add_sync(kWholeWarp, total);
  if (lane_index() > 0) return;
  lists.longest_first[first_list + rank] = position;
  // The last heads must hold enough work to keep every CTA busy while their longest tile runs.
  if (rank == 0 && list / lists.positions == lists.sets() - 1) {
    *lists.tail_heads = ceilf(heads_at_once * length / total);
  }
}

// Before the kernel whose tiles `schedule` describes, and after its segment ranges. It has `ctas` at once.
template <class Config, class Schedule, class Workspace>
static cudaError_t launch_list_blocks(Problem& problem, const Schedule& schedule, const Workspace& workspace,
                                      int ctas, bool overlaps_previous, cudaStream_t stream) {
  const BlockLists& lists = workspace.block_lists;
  const int count = lists.sets() * lists.positions;
  if constexpr (Config::kMasks) {
    if (problem.has_mask()) {
      JFA_RETURN_IF_ERROR(launch_pack_mask<Schedule::kRowsAreKeys>(problem, workspace.packed_mask, stream));
      JFA_RETURN_IF_ERROR(launch(list_blocks<Schedule>, {count, kListThreads, 0, overlaps_previous}, stream,
                                 problem, schedule,
                                 static_cast<const SegmentRange*>(workspace.segment_ranges), lists));
    }
  }
  if (!lists.longest_first) return cudaSuccess;
  return launch(sort_lists,
                {divide_up(count, kListThreads / kWarpThreads), kListThreads, 0, overlaps_previous}, stream,
                lists, float(ctas) * lists.positions / schedule.order.tiles_per_head);
}

}  // namespace jfa::attention
