// The kernels after the backward pass, which round its float32 accumulators to 16 bits.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "attention/backward/slot_span.cuh"
#include "runtime/launch.h"

namespace jfa::attention {

// Skips what DqKeeper has converted: the spans that it claimed, among the first `convertible_spans`.
template <class Element, int Dim, PieceOrder Order>
static __global__ void __launch_bounds__(kSpanThreads)
    convert_dq_accumulator(const __grid_constant__ BackwardParams params, const BackwardWorkspace workspace,
                           int convertible_spans) {
  const Problem& problem = params.problem;
  const SlotSpan span(problem);
  const int first_slot = span.first_slot + threadIdx.x / kWarpThreads * 8;
  cutlass::arch::launch_dependent_grids();
  cutlass::arch::wait_on_dependent_grids();
  if (first_slot < kSlotMargin || first_slot >= slot_count(problem.queries)) return;
  const int number = (span.batch * problem.heads() + span.head) * spans_per_head(problem.queries) +
                     (first_slot - kSlotMargin) / kSpanSlots;
  if (number < convertible_spans && number < *workspace.claimed_spans) return;
  DqAccumulator<Dim, Order>(problem, workspace)
      .template convert<Element, Dim>(params, span.batch, span.head, first_slot);
}

// For dK and dV, where a KV head's query heads were split among tiles. Each thread takes 4 columns.
template <class Element, int KeyDim, int ValueDim>
static __global__ void __launch_bounds__(kSpanThreads)
    convert_dkv_accumulator(const __grid_constant__ BackwardParams params, const BackwardWorkspace workspace,
                            int64_t rows) {
  constexpr int kRowVectors = (KeyDim + ValueDim) / 4;
  const int64_t index = int64_t{blockIdx.x} * kSpanThreads + threadIdx.x, row = index / kRowVectors;
  const bool is_value = index % kRowVectors * 4 >= KeyDim;
  const int column = index % kRowVectors * 4 - (is_value ? KeyDim : 0),
            width = is_value ? params.problem.value_dim : params.problem.key_dim;
  cutlass::arch::wait_on_dependent_grids();
  if (row >= rows || column >= width) return;
  float4 sums = {};
  for (int copy = 0; copy < workspace.dkv_copies; ++copy) {
    const float4 part = __ldcs(reinterpret_cast<const float4*>(workspace.dkv_accumulator) +
                               copy * rows * kRowVectors + index);
    sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
  }
  *reinterpret_cast<uint2*>(static_cast<Element*>(is_value ? params.d_value : params.d_key) + row * width +
                            column) = {pack_pair<Element>(sums.x, sums.y),
                                       pack_pair<Element>(sums.z, sums.w)};
}

template <class Config, PieceOrder Order>
cudaError_t launch_convert_dq(const BackwardParams& params, const BackwardSchedule& schedule,
                              const DqUpkeep& upkeep, const BackwardWorkspace& workspace,
                              bool overlaps_previous, cudaStream_t stream) {
  const Problem& p = params.problem;
  return launch(convert_dq_accumulator<typename Config::Element, Config::kKeyDim, Order>,
                {SlotSpan::count(p), kSpanThreads, 0, overlaps_previous}, stream, params, workspace,
                upkeep.converted_heads * schedule.query_heads(p) * spans_per_head(p.queries));
}

template <class Config>
cudaError_t launch_convert_dkv(const BackwardParams& params, const BackwardSchedule& schedule,
                               const BackwardWorkspace& workspace, bool overlaps_previous,
                               cudaStream_t stream) {
  if (schedule.head_splits == 1) return cudaSuccess;
  const Problem& p = params.problem;
  const int64_t rows = int64_t{p.batch} * p.keys * p.kv_heads;
  const int64_t vectors = rows * (Config::kKeyDim + Config::kValueDim) / 4;
  return launch(convert_dkv_accumulator<typename Config::Element, Config::kKeyDim, Config::kValueDim>,
                {int(divide_up(vectors, kSpanThreads)), kSpanThreads, 0, overlaps_previous}, stream, params,
                workspace, rows);
}

}  // namespace jfa::attention
