// The last kernel of a launch. It merges the splits of each row, in proportion to their sums of weights.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "paged/tile_rows.cuh"
#include "runtime/launch.h"

namespace jfa::paged {

constexpr int kCombineWarps = 16;

// The CTA of a split takes its share of the position's rows, and a warp one row at a time.
template <class Element>
static __global__ void __launch_bounds__(kCombineWarps* kWarpThreads, 2)
    combine_splits(const __grid_constant__ Work work) {
  cutlass::arch::wait_on_dependent_grids();
  cutlass::arch::launch_dependent_grids();
  const Workspace& from = work.workspace;
  if (blockIdx.x >= from.counts->split_tiles) return;
  const ScaledTile tile(work, blockIdx.x);
  const TileRows<Element, false> rows{work, tile, 0};
  const int width = work.params.value_dim, stride = work.schedule.tile_rows;

  for (int row = tile.split + tile.splits * warp_index(); row < tile.rows;
       row += tile.splits * kCombineWarps) {
    const int first = rows.partial_index(row) - tile.split * stride, end = first + tile.splits * stride;
    float highest = -FLT_MAX;
    for (int at = first + lane_index() * stride; at < end; at += kWarpThreads * stride) {
      highest = fmaxf(highest, from.partial_max[at]);
    }
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, distance));
    }

    for (int column = 4 * lane_index(); column < width; column += 4 * kWarpThreads) {
      float sum = 0;
      float4 out{};
#pragma unroll 4
      for (int at = first; at < end; at += stride) {
        const float weight = from.partial_sum[at] * __expf(from.partial_max[at] - highest);
        const float4 part = *reinterpret_cast<const float4*>(from.partial_out + at * width + column);
        sum += weight;
        out = {fmaf(weight, part.x, out.x), fmaf(weight, part.y, out.y), fmaf(weight, part.z, out.z),
               fmaf(weight, part.w, out.w)};
      }
      const float factor = sum == 0 ? 0 : __fdividef(1, sum);
      Element* to = static_cast<Element*>(work.params.out) + int64_t{rows.index(row)} * width + column;
      *reinterpret_cast<uint2*>(to) = {pack_pair<Element>(factor * out.x, factor * out.y),
                                       pack_pair<Element>(factor * out.z, factor * out.w)};
      if (column == 0 && work.params.lse) work.params.lse[rows.index(row)] = log_sum_exp({highest, sum});
    }
  }
}

template <class Element>
static cudaError_t launch_combine(const Work& work, bool overlaps_previous, cudaStream_t stream) {
  const int ctas = work.schedule.most_split_entries * work.schedule.groups;
  if (ctas == 0) return cudaSuccess;
  return launch(combine_splits<Element>, {ctas, kCombineWarps * kWarpThreads, 0, overlaps_previous}, stream,
                work);
}

}  // namespace jfa::paged
