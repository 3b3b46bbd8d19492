// The combine: merges the pieces of each tile that was cut, each in proportion to its sum of weights.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "attention/decode/results.cuh"
#include "runtime/launch.h"

namespace jfa::attention {

constexpr int kCombineThreads = kMostDecodingCtas, kCombineWarps = kCombineThreads / kWarpThreads;
constexpr int kCombineColumns = 4 * kWarpThreads;  // Of a warp.
constexpr int kCombineCtasPerMultiprocessor = 3;

// Merges four columns of one row of the tile that CTA `cta` has cut. `dim` is the decoding kernel's value_dim.
template <class Element>
__device__ __forceinline__ void merge_pieces(const DecodeParams& params, const Shares& shares,
                                             const DecodeWorkspace& workspace, int dim, int cta, const Cut& cut,
                                             int row, int column) {
  constexpr int kBatch = 8;  // Of pieces, whose loads are in flight together.
  const Problem& p = params.problem;
  RowStatistics all;
  float4 out{};
  for (int first = 0; first < cut.pieces; first += kBatch) {
    RowStatistics statistics[kBatch];
    float4 values[kBatch];
    float highest = all.max;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = shares.slot(cta, smaller(first + i, cut.pieces - 1)) * workspace.rows + row;
      statistics[i] = {workspace.partial_max[at], workspace.partial_sum[at]};
      values[i] = *reinterpret_cast<const float4*>(workspace.partial_out + int64_t{at} * dim + column);
      highest = fmaxf(highest, statistics[i].max);
    }
    const float correction = __expf(all.max - highest);
    all = {highest, all.sum * correction};
    out = {out.x * correction, out.y * correction, out.z * correction, out.w * correction};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = first + i < cut.pieces ? statistics[i].sum * __expf(statistics[i].max - highest) : 0;
      all.sum += weight;
      out = {fmaf(weight, values[i].x, out.x), fmaf(weight, values[i].y, out.y),
             fmaf(weight, values[i].z, out.z), fmaf(weight, values[i].w, out.w)};
    }
  }

  const DecodedRow at(p, cut.tile, row);
  if (column == 0) at.store_statistics(params, cut.tile.sequence, all);
  const float factor = all.sum == 0 ? 0 : __fdividef(1, all.sum);
  *reinterpret_cast<uint2*>(static_cast<Element*>(params.out) + at.index * p.value_dim + column) = {
      pack_pair<Element>(factor * out.x, factor * out.y), pack_pair<Element>(factor * out.z, factor * out.w)};
}

// A warp takes 128 columns of one row at a time. Most CTAs of the decoding kernel cut nothing, so the warps
// count only those that do.
template <class Element>
static __global__ void __launch_bounds__(kCombineThreads, kCombineCtasPerMultiprocessor)
    combine_pieces(const __grid_constant__ DecodeParams params, const __grid_constant__ Shares shares,
                   const __grid_constant__ DecodeWorkspace workspace, int dim) {
  __shared__ Cut cuts[kCombineThreads];
  __shared__ int cutting_ctas[kCombineThreads], counts[kCombineWarps];
  const int warp = warp_index(), parts = divide_up(dim, kCombineColumns);
  cutlass::arch::wait_on_dependent_grids();
  cutlass::arch::launch_dependent_grids();

  const Cut own = threadIdx.x < shares.ctas() ? workspace.cuts[threadIdx.x] : Cut{};
  const unsigned cutting = __ballot_sync(kWholeWarp, own.pieces > 0);
  if (lane_index() == 0) counts[warp] = __popc(cutting);
  const int count = __syncthreads_count(own.pieces > 0);
  if (own.pieces > 0) {
    int place = __popc(cutting & ((1u << lane_index()) - 1));
    for (int before = 0; before < warp; ++before) place += counts[before];
    cuts[place] = own;
    cutting_ctas[place] = threadIdx.x;
  }
  __syncthreads();

  for (int i = warp * gridDim.x + blockIdx.x; i < count * workspace.rows * parts; i += kCombineWarps * gridDim.x) {
    const int place = i / parts / workspace.rows, row = i / parts % workspace.rows;
    const int column = i % parts * kCombineColumns + 4 * lane_index();
    if (row < cuts[place].tile.rows && column < params.problem.value_dim) {
      merge_pieces<Element>(params, shares, workspace, dim, cutting_ctas[place], cuts[place], row, column);
    }
  }
}

template <class Element>
cudaError_t launch_combine(const DecodeParams& params, const Shares& shares, const DecodeWorkspace& workspace,
                           int dim, cudaStream_t stream) {
  if (!shares.splits) return cudaSuccess;
  const int most_warps = shares.ctas() * workspace.rows * divide_up(dim, kCombineColumns);
  const int ctas = smaller(divide_up(most_warps, kCombineWarps), kCombineCtasPerMultiprocessor * shares.ctas());
  return launch(combine_pieces<Element>, {ctas, kCombineThreads, 0, true}, stream, params, shares, workspace, dim);
}

}  // namespace jfa::attention
