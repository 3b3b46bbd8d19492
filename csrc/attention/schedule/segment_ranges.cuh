// Finds, for each tile, the columns that its segment ids can match, so that the main kernels skip the others.
#pragma once

#include <climits>

#include "arch/fragment.cuh"
#include "attention/schedule/backward.h"
#include "runtime/launch.h"

namespace jfa::attention {

constexpr int kSegmentRangeThreads = 256;
static_assert(kSegmentRangeThreads >= 64 * kMaxConsumers, "A thread takes a row.");

// One CTA per tile position and batch entry. Static, like all that both families launch: the linker would
// otherwise keep one family's copy for both.
template <class Schedule>
static __global__ void __launch_bounds__(kSegmentRangeThreads)
    find_segment_ranges(const __grid_constant__ Problem problem, const Schedule schedule,
                        SegmentRange* segment_ranges) {
  constexpr bool kRowsAreKeys = std::is_same_v<Schedule, BackwardSchedule>;
  __shared__ int32_t ids[kSegmentRangeThreads];  // One for each segment among the tile's rows.
  __shared__ int segments, first, last, matches;

  const int batch = blockIdx.x / schedule.positions;
  const int32_t* queries = problem.query_segments + int64_t{batch} * problem.kv_heads * problem.queries;
  const int32_t* keys = problem.key_segments + int64_t{batch} * problem.kv_heads * problem.keys;
  const int32_t* row_ids = kRowsAreKeys ? keys : queries;
  const int32_t* column_ids = kRowsAreKeys ? queries : keys;
  const Band band = schedule.band(problem, batch);
  const int first_row = schedule.first_row(problem, band, blockIdx.x % schedule.positions);
  const Range rows = band.rows & Range{first_row, first_row + schedule.tile_rows};

  if (threadIdx.x == 0) segments = 0, first = INT_MAX, last = -1, matches = 0;
  __syncthreads();
  const int row = rows.begin + threadIdx.x;
  if (row < rows.end && (row == rows.begin || row_ids[row] != row_ids[row - 1])) {
    ids[atomicAdd(&segments, 1)] = row_ids[row];
  }
  __syncthreads();

  const Range columns = band.seen_by_any(rows);
  int own_first = INT_MAX, own_last = -1, own_matches = 0;
#pragma unroll 8
  for (int column = columns.begin + threadIdx.x; column < columns.end; column += kSegmentRangeThreads) {
    const int32_t id = __ldg(column_ids + column);
    bool match = id == ids[0];
#pragma unroll 1
    for (int segment = 1; segment < segments; ++segment) match |= id == ids[segment];
    if (match) own_first = min(own_first, column), own_last = column, ++own_matches;
  }
  atomicMin(&first, own_first);
  atomicMax(&last, own_last);
  atomicAdd(&matches, own_matches);
  __syncthreads();

  if (threadIdx.x == 0) {
    const Range reached = matches ? Range{first, last + 1} : Range{0, 0};
    segment_ranges[blockIdx.x] = {reached, segments == 1 && matches == reached.size()};
  }
}

template <class Schedule>
static cudaError_t launch_find_segment_ranges(const Problem& problem, const Schedule& schedule,
                                              SegmentRange* segment_ranges, cudaStream_t stream) {
  if (!problem.query_segments) return cudaSuccess;
  return launch(find_segment_ranges<Schedule>, {problem.batch * schedule.positions, kSegmentRangeThreads},
                stream, problem, schedule, segment_ranges);
}

}  // namespace jfa::attention
