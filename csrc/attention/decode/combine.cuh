// The combine: merges the pieces of each tile that was cut, each in proportion to its sum of weights.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "attention/decode/results.cuh"
#include "runtime/launch.h"

namespace jfa::attention {

constexpr int kCombineThreads = kMostDecodingCtas, kCombineWarps = kCombineThreads / kWarpThreads;
constexpr int kCombineColumns = 4 * kWarpThreads;  // Of a warp.
constexpr int kCombineCtasPerMultiprocessor = 3;

// Merges four columns in each of `Parts` runs of one row of the tile that CTA `cta` has cut. `dim` is the
// decoding kernel's value_dim.
template <class Element, int Parts>
__device__ __forceinline__ void merge_pieces(const DecodeParams& params, const Shares& shares,
                                             const DecodeWorkspace& workspace, int dim, int cta,
                                             const Cut& cut, int row, int column) {
  constexpr int kBatch = 8 / Parts;  // Of pieces, whose loads are in flight together.
  const Problem& p = params.problem;
  RowStatistics all;
  float4 out[Parts]{};
  for (int first = 0; first < cut.pieces; first += kBatch) {
    RowStatistics statistics[kBatch];
    float4 values[kBatch][Parts];
    float highest = all.max;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = shares.slot(cta, smaller(first + i, cut.pieces - 1)) * workspace.rows + row;
      statistics[i] = {workspace.partial_max[at], workspace.partial_sum[at]};
      const auto* from = reinterpret_cast<const float4*>(workspace.partial_out + int64_t{at} * dim + column);
#pragma unroll
      for (int part = 0; part < Parts; ++part) values[i][part] = from[part * kWarpThreads];
      highest = fmaxf(highest, statistics[i].max);
    }
    const float correction = __expf(all.max - highest);
    all = {highest, all.sum * correction};
#pragma unroll
    for (float4& x : out) x = {x.x * correction, x.y * correction, x.z * correction, x.w * correction};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight =
          first + i < cut.pieces ? statistics[i].sum * __expf(statistics[i].max - highest) : 0;
      all.sum += weight;
#pragma unroll
      for (int part = 0; part < Parts; ++part) {
        const float4 x = values[i][part], sum = out[part];
        out[part] = {fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y), fmaf(weight, x.z, sum.z),
                     fmaf(weight, x.w, sum.w)};
      }
    }
  }

  const DecodedRow at(p, cut.tile, row);
  if (column == 0) at.store_statistics(params, cut.tile.sequence, all);
  const float factor = all.sum == 0 ? 0 : __fdividef(1, all.sum);
  auto* to = reinterpret_cast<uint2*>(static_cast<Element*>(params.out) + at.index * p.value_dim + column);
#pragma unroll
  for (int part = 0; part < Parts; ++part) {
    if (column + part * kCombineColumns >= p.value_dim) break;
    const float4 x = out[part];
    to[part * kWarpThreads] = {pack_pair<Element>(factor * x.x, factor * x.y),
                               pack_pair<Element>(factor * x.z, factor * x.w)};
  }
}

// A warp takes 128 columns of one row at a time. Most CTAs of the decoding kernel cut nothing, so the warps
// count only those that do.
template <class Element>
static __global__ void __launch_bounds__(kCombineThreads, kCombineCtasPerMultiprocessor)
    combine_pieces(const __grid_constant__ DecodeParams params, const __grid_constant__ Shares shares,
                   const __grid_constant__ DecodeWorkspace workspace, int dim) {
  __shared__ Cut cuts[kCombineThreads];
  __shared__ int cutting_ctas[kCombineThreads], counts[kCombineWarps];
  const int warp = warp_index();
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
  // The widest rows go to one warp each, which spares instructions, unless it would wait for many pieces.
  constexpr int kWidestParts = 4, kFewPieces = 4;
  const bool takes_rows =
      __syncthreads_and(own.pieces <= kFewPieces) && dim == kWidestParts * kCombineColumns;
  const int parts = takes_rows ? 1 : divide_up(dim, kCombineColumns);

  for (int i = warp * gridDim.x + blockIdx.x; i < count * workspace.rows * parts;
       i += kCombineWarps * gridDim.x) {
    const int place = i / parts / workspace.rows, row = i / parts % workspace.rows;
    const int column = i % parts * kCombineColumns + 4 * lane_index();
    const Cut& cut = cuts[place];
    if (row >= cut.tile.rows || column >= params.problem.value_dim) continue;
    if (takes_rows) {
      merge_pieces<Element, kWidestParts>(params, shares, workspace, dim, cutting_ctas[place], cut, row,
                                          column);
    } else {
      merge_pieces<Element, 1>(params, shares, workspace, dim, cutting_ctas[place], cut, row, column);
    }
  }
}

template <class Element>
cudaError_t launch_combine(const DecodeParams& params, const Shares& shares, const DecodeWorkspace& workspace,
                           int dim, cudaStream_t stream) {
  if (!shares.splits) return cudaSuccess;
  const int most_warps = shares.ctas() * workspace.rows * divide_up(dim, kCombineColumns);
  const int ctas =
      smaller(divide_up(most_warps, kCombineWarps), kCombineCtasPerMultiprocessor * shares.ctas());
  return launch(combine_pieces<Element>, {ctas, kCombineThreads, 0, true}, stream, params, shares, workspace,
                dim);
}

}  // namespace jfa::attention
