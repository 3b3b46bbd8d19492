// Finds, for each tile, the columns that its segment ids can match, so that the main kernels skip the others.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include <climits>

#include "arch/fragment.cuh"
#include "attention/schedule/tile.h"
#include "runtime/launch.h"

namespace jfa::attention {

constexpr int kFewestSegmentThreads = 256, kMostSegmentThreads = 512;
static_assert(kFewestSegmentThreads >= 64 * kMaxConsumers, "A thread takes a row.");

// A run of equal ids among a tile's rows, and the runs of that id among the columns.
struct SegmentRuns {
  int32_t id;
  int begin, end, count;
};

// Notes where runs of the segments' ids begin and end among `columns`. By a whole CTA.
__device__ inline void find_runs(const int32_t* ids, Range columns, SegmentRuns* segments,
                                 int segment_count) {
  constexpr int kBatch = 16;  // Loads in flight.
  // A warp's first lane only supplies the id before the second's.
  const int stride = blockDim.x / kWarpThreads * (kWarpThreads - 1);
  const int own = threadIdx.x - threadIdx.x / kWarpThreads - 1;
  for (int first = columns.begin; first <= columns.end; first += kBatch * stride) {
    int32_t after[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      after[i] = __ldg(ids + clamped(first + i * stride + own, columns.begin, columns.end - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = first + i * stride + own;
      const int32_t before = __shfl_up_sync(kWholeWarp, after[i], 1);
      if (lane_index() == 0 || (before == after[i] && column != columns.begin && column != columns.end))
        continue;
#pragma unroll 1
      for (SegmentRuns* runs = segments; runs < segments + segment_count; ++runs) {
        if (column > columns.begin && before == runs->id) atomicMax(&runs->end, column);
        if (column < columns.end && after[i] == runs->id)
          atomicMin(&runs->begin, column), atomicAdd(&runs->count, 1);
      }
    }
  }
}

// One CTA per tile position and batch entry. Static, like all that both families launch: the linker would
// otherwise keep one family's copy for both.
template <class Schedule>
static __global__ void __launch_bounds__(kMostSegmentThreads, 2)
    find_segment_ranges(const __grid_constant__ Problem problem, const Schedule schedule,
                        SegmentRange* segment_ranges, int* lengths) {
  cutlass::arch::launch_dependent_grids();
  constexpr bool kRowsAreKeys = Schedule::kRowsAreKeys;
  __shared__ SegmentRuns segments[64 * kMaxConsumers];
  __shared__ int segment_count;
  __shared__ Range reached, common[kMaxConsumers];

  const int batch = blockIdx.x / schedule.positions;
  const int32_t* queries = problem.query_segments + int64_t{batch} * problem.kv_heads * problem.queries;
  const int32_t* keys = problem.key_segments + int64_t{batch} * problem.kv_heads * problem.keys;
  const int32_t* row_ids = kRowsAreKeys ? keys : queries;
  const Band band = schedule.band(problem, batch);
  const int first_row = schedule.first_row(problem, band, blockIdx.x % schedule.positions);
  const Range rows = band.rows & Range{first_row, first_row + schedule.tile_rows};
  const int row = first_row + threadIdx.x;
  const int32_t id = rows.contains(row) ? row_ids[row] : 0;
  const bool starts_run = rows.contains(row) && (row == rows.begin || id != row_ids[row - 1]);

  if (threadIdx.x == 0) segment_count = 0, reached = {INT_MAX, 0};
  if (threadIdx.x < kMaxConsumers) common[threadIdx.x] = Range::everything();
  __syncthreads();
  if (starts_run) segments[atomicAdd(&segment_count, 1)] = {id, INT_MAX, 0, 0};
  __syncthreads();
  const Range columns = band.seen_by_any(rows);
  if (!columns.empty()) find_runs(kRowsAreKeys ? queries : keys, columns, segments, segment_count);
  __syncthreads();

  SegmentRuns own{};
  for (int i = 0; rows.contains(row) && i < segment_count; ++i) {
    if (segments[i].id == id && segments[i].count > 0) own = segments[i];
  }
  if (starts_run && own.count > 0) atomicMin(&reached.begin, own.begin), atomicMax(&reached.end, own.end);
  if (starts_run || (rows.contains(row) && threadIdx.x % 64 == 0)) {
    atomicMax(&common[threadIdx.x / 64].begin, own.begin);
    atomicMin(&common[threadIdx.x / 64].end, own.end);
  }
  const bool has_gaps = __syncthreads_or(own.count > 1);

  SegmentRange& range = segment_ranges[blockIdx.x];
  if (threadIdx.x < schedule.tile_rows) range.of_row[threadIdx.x] = {own.begin, own.end};
  if (threadIdx.x < kMaxConsumers) range.common[threadIdx.x] = common[threadIdx.x];
  if (threadIdx.x > 0) return;
  range.columns = reached.empty() ? Range{0, 0} : reached;
  range.is_uniform = segment_count == 1;
  range.has_gaps = has_gaps;
  if (lengths) lengths[blockIdx.x] = 1 + range.columns.size() / schedule.block_columns;
}

template <class Schedule, class Workspace>
static cudaError_t launch_find_segment_ranges(const Problem& problem, const Schedule& schedule,
                                              const Workspace& workspace, cudaStream_t stream) {
  if (!problem.query_segments) return cudaSuccess;
  const int threads =
      larger(problem.queries, problem.keys) > 8192 ? kMostSegmentThreads : kFewestSegmentThreads;
  return launch(find_segment_ranges<Schedule>, {problem.batch * schedule.positions, threads}, stream, problem,
                schedule, workspace.segment_ranges,
                problem.has_mask() ? nullptr : workspace.block_lists.lengths);
}

}  // namespace jfa::attention
