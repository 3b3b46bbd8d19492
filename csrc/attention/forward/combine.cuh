// The split-KV combine: merges the partial results of decoding, each in proportion to its sum of weights.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "attention/score/softmax.cuh"
#include "attention/workspace.h"
#include "runtime/launch.h"

namespace jfa::attention {

// One CTA per row of [B, H, T G], one thread per column.
template <class Element, int Dim>
static __global__ void __launch_bounds__(Dim) combine_splits(const __grid_constant__ ForwardParams params,
                                                             const ForwardWorkspace workspace, int splits) {
  const Problem& problem = params.problem;
  const int rows = problem.queries * problem.heads_per_kv, row = blockIdx.x % rows,
            kv_head = blockIdx.x / rows;
  const int64_t first = int64_t{kv_head} * splits * rows + row;
  cutlass::arch::wait_on_dependent_grids();

  float highest = -FLT_MAX, total = 0, sum = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split)
    highest = fmaxf(highest, workspace.partial_max[first + split * rows]);
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const int64_t at = first + split * rows;
    const float weight = workspace.partial_sum[at] * __expf(workspace.partial_max[at] - highest);
    total += weight;
    sum += weight * workspace.partial_out[at * Dim + threadIdx.x];
  }

  const int query = row / problem.heads_per_kv, query_head = row % problem.heads_per_kv,
            head = kv_head * problem.heads_per_kv + query_head;
  const float out = total == 0 ? 0 : sum / total;
  if (threadIdx.x == 0) {
    params.row_max[head * problem.queries + query] = highest;
    params.row_sum[head * problem.queries + query] = total;
  }
  if (threadIdx.x < problem.value_dim) {
    const int64_t token = head / problem.heads() * problem.queries + query;
    static_cast<Element*>(
        params.out)[(token * problem.heads() + head % problem.heads()) * problem.value_dim + threadIdx.x] =
        Element(out);
  }
}

template <class Config>
cudaError_t launch_combine_splits(const ForwardParams& params, const ForwardWorkspace& workspace, int splits,
                                  bool overlaps_previous, cudaStream_t stream) {
  if (splits == 1) return cudaSuccess;
  const Problem& p = params.problem;
  return launch(combine_splits<typename Config::Element, Config::kValueDim>,
                {p.batch * p.heads() * p.queries, Config::kValueDim, 0, overlaps_previous}, stream, params,
                workspace, splits);
}

}  // namespace jfa::attention
