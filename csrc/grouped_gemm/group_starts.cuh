// A one-warp kernel that turns the group sizes into GroupStarts, so that they never visit the host.
#pragma once

#include "arch/fragment.cuh"
#include "grouped_gemm/params.h"
#include "grouped_gemm/schedule.h"

namespace jfa::grouped {

// The inclusive prefix sum of `value` over the warp's lanes.
template <class Int>
__device__ Int prefix_sum(Int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const Int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

template <class Int>
__device__ Int from_last_lane(Int value) {
  return __shfl_sync(kWholeWarp, value, kWarpThreads - 1);
}

// Negative sizes count as 0 and groups end at row `rows`, so no size can lead outside a buffer.
static __global__ void group_starts_kernel(GroupSizes list, int rows, Schedule schedule, int clusters,
                                           GroupStarts starts) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");  // The GEMM may set itself up meanwhile.
#endif

  const int64_t offset = list.offset ? *list.offset : 0;
  auto size_of = [&](int64_t index) -> int64_t {
    return 0 <= index && index < list.listed ? larger(__ldg(list.sizes + index), 0) : 0;
  };

  int64_t rows_before = 0;
  for (int index = lane_index(); index < smaller<int64_t>(offset, list.listed); index += kWarpThreads) {
    rows_before += size_of(index);
  }
  rows_before = from_last_lane(prefix_sum(rows_before));
  int tiles_before = 0;

  // Group G, one past the last, supplies the closing entries.
  int64_t next_size = size_of(offset + lane_index());
  for (int group = lane_index(); group - lane_index() <= schedule.groups; group += kWarpThreads) {
    const int64_t size = next_size;
    next_size = size_of(offset + group + kWarpThreads);
    const int64_t end = rows_before + prefix_sum(size);
    const int first_row = smaller<int64_t>(end - size, rows);
    const int tiles = schedule.count_row_tiles(smaller<int64_t>(end, rows) - first_row);
    const int tiles_end = tiles_before + prefix_sum(tiles);
    if (group <= schedule.groups) {
      starts.row_starts[group] = first_row;
      starts.tile_starts[group] = tiles_end - tiles;
    }
    rows_before = from_last_lane(end);
    tiles_before = from_last_lane(tiles_end);
  }
  if (lane_index() == 0)
    *starts.next_work_index = clusters;  // A cluster's first work index is its own number.
}

}  // namespace jfa::grouped
