// The combine: merges the pieces of each tile that was cut, each in proportion to its sum of weights.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "attention/decode/results.cuh"
#include "runtime/launch.h"

namespace jfa::attention {

constexpr int kCombineWarps = 8;
constexpr int kCombineColumns = 4 * kWarpThreads;

// A warp takes 128 columns of one row of one Cut. `dim` is the decoding kernel's value_dim.
template <class Element>
static __global__ void __launch_bounds__(kCombineWarps* kWarpThreads)
    combine_pieces(const __grid_constant__ DecodeParams params, const Shares shares,
                   const DecodeWorkspace workspace, int dim) {
  constexpr int kBatch = 8;  // Of pieces, whose loads are in flight together.
  const Problem& p = params.problem;
  const int parts = divide_up(dim, kCombineColumns), warp = blockIdx.x * kCombineWarps + warp_index();
  const int cta = warp / parts / workspace.rows, row = warp / parts % workspace.rows;
  const int column = warp % parts * kCombineColumns + 4 * lane_index();
  cutlass::arch::wait_on_dependent_grids();
  cutlass::arch::launch_dependent_grids();
  if (cta >= shares.ctas() || column >= p.value_dim) return;
  const Cut cut = workspace.cuts[cta];
  if (cut.pieces == 0 || row >= cut.tile.rows) return;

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

template <class Element>
cudaError_t launch_combine(const DecodeParams& params, const Shares& shares, const DecodeWorkspace& workspace,
                           int dim, cudaStream_t stream) {
  if (!shares.splits) return cudaSuccess;
  const int warps = shares.ctas() * workspace.rows * divide_up(dim, kCombineColumns);
  return launch(combine_pieces<Element>, {divide_up(warps, kCombineWarps), kCombineWarps * kWarpThreads, 0, true},
                stream, params, shares, workspace, dim);
}

}  // namespace jfa::attention
