// The small kernels around the backward pass. All are bound by memory.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>
#include <cutlass/array.h>

#include "attention/backward/dq_accumulator.cuh"
#include "attention/schedule/segment_ranges.cuh"
#include "attention/score/softmax.cuh"

namespace jfa::attention {

constexpr int kHelperThreads = 256;

// A block's run. Heads vary fastest, as in memory. The batch goes backwards: what the next kernel reads first
// is then written last, and what the previous one wrote last is read first, while it is still in L2.
struct SlotSpan {
  int batch, head, first_slot;

  JFA_HOST_DEVICE static int per_head(const Problem& problem) {
    return divide_up(slot_count(problem.queries), kSpanSlots);
  }

  static int count(const Problem& problem) { return problem.batch * problem.heads() * per_head(problem); }

  __device__ explicit SlotSpan(const Problem& problem) {
    const unsigned index = gridDim.x - 1 - blockIdx.x, span = index / problem.heads();
    head = index % problem.heads();
    batch = span / per_head(problem);
    first_slot = span % per_head(problem) * kSpanSlots;
  }
};

// Fills scratch: each query's offset, lse and delta, and zeros for the counters and for the sums
// of d_query. The pass clears those of `spared_heads`, in [B, H, G].
template <class Element, int Dim>
static __global__ void __launch_bounds__(kHelperThreads)
    prepare_backward(const __grid_constant__ BackwardParams params, const BackwardWorkspace workspace,
                     int64_t counter_words, Range spared_heads) {
  constexpr int kRowThreads = Dim / 8, kRowsAtOnce = kHelperThreads / kRowThreads;
  using Vector = cutlass::AlignedArray<Element, 8>;
  cutlass::arch::launch_dependent_grids();
  const Problem& problem = params.problem;
  const SlotSpan span(problem);
  const int length = query_length(problem, span.batch), slots = slot_count(problem.queries);
  const int64_t head = int64_t{span.batch} * problem.heads() + span.head;
  const int column = threadIdx.x % kRowThreads * 8;

  Vector out[kSpanSlots / kRowsAtOnce], d_out[kSpanSlots / kRowsAtOnce];
  auto slot_of = [&](int i) { return span.first_slot + i * kRowsAtOnce + int(threadIdx.x) / kRowThreads; };
#pragma unroll
  for (int i = 0; i < kSpanSlots / kRowsAtOnce; ++i) {
    const int query = slot_of(i) - slot_shift(length);
    const int64_t at =
        ((int64_t{span.batch} * problem.queries + query) * problem.heads() + span.head) * problem.value_dim +
        column;
    uint4 words[2] = {};
    if (Range{0, length}.contains(query) && column < problem.value_dim) {
      words[0] = __ldcs(reinterpret_cast<const uint4*>(static_cast<const Element*>(params.out) + at));
      words[1] = __ldg(reinterpret_cast<const uint4*>(static_cast<const Element*>(params.d_out) + at));
    }
    reinterpret_cast<uint4&>(out[i]) = words[0];
    reinterpret_cast<uint4&>(d_out[i]) = words[1];
  }

  // The first threads also take a slot each. All loads come before any use, so that they are in flight
  // together.
  const int slot = span.first_slot + threadIdx.x, own_query = slot - slot_shift(length);
  const bool has_slot = threadIdx.x < kSpanSlots && slot < slots,
             is_live = has_slot && Range{0, length}.contains(own_query);
  const int64_t own = head * problem.queries + own_query;
  const RowStatistics row =
      is_live ? RowStatistics{params.row_max[own], params.row_sum[own]} : RowStatistics{};
  const float d_lse = is_live && params.d_lse ? params.d_lse[own] : 0;
  const uint32_t word = is_live && problem.dropout_rows ? problem.dropout_rows[own] : 0;

  // What is added to the margin is never read, so it can stay dirty.
  if (!spared_heads.contains(head) && span.first_slot >= kSlotMargin) {
    float4* sums =
        reinterpret_cast<float4*>(workspace.d_query + head * slots * Dim) + span.first_slot * 4 + threadIdx.x;
    if (span.first_slot + threadIdx.x / 4 < slots) {
#pragma unroll
      for (int piece_row = 0; piece_row < Dim / kWarpRows; ++piece_row)
        sums[int64_t{piece_row} * slots * 4] = {};
    }
  }
  for (int64_t i = int64_t{blockIdx.x} * kHelperThreads + threadIdx.x; i < counter_words / 4;
       i += int64_t{gridDim.x} * kHelperThreads) {
    reinterpret_cast<int4*>(workspace.claimed_tiles)[i] = {};
  }

  __shared__ float deltas[kSpanSlots];
#pragma unroll
  for (int i = 0; i < kSpanSlots / kRowsAtOnce; ++i) {
    float delta = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) delta += float(Element(out[i][j])) * float(Element(d_out[i][j]));
#pragma unroll
    for (int lanes = kRowThreads / 2; lanes > 0; lanes /= 2)
      delta += __shfl_xor_sync(kWholeWarp, delta, lanes);
    if (column == 0) deltas[slot_of(i) - span.first_slot] = delta;
  }
  __syncthreads();

  if (!has_slot) return;
  workspace.offset[head * slots + slot] = row.offset();
  workspace.lse[head * slots + slot] = row.lse();
  workspace.delta[head * slots + slot] = row.sum == 0 ? 0 : deltas[threadIdx.x] - d_lse;
  if (problem.dropout_rows) workspace.dropout_seeds[head * slots + slot] = word;
}

// Rounds the sums of d_query that the pass has not: it has done the runs it claimed, up to
// `convertible_spans`.
template <class Element, int Dim, PieceOrder Order>
static __global__ void __launch_bounds__(kHelperThreads)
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
  convert_dq<Element, Dim, Dim, Order>(params, workspace, span.batch, span.head, first_slot);
}

// Rounds d_key and d_value, where several tiles have added to them. Each thread takes 4 columns.
template <class Element, int Dim>
static __global__ void __launch_bounds__(kHelperThreads)
    convert_dkv_accumulator(const __grid_constant__ BackwardParams params, const BackwardWorkspace workspace,
                            int64_t rows) {
  const int64_t index = int64_t{blockIdx.x} * kHelperThreads + threadIdx.x, row = index / (Dim / 2);
  const bool is_value = index / (Dim / 4) % 2;
  const int column = index % (Dim / 4) * 4,
            width = is_value ? params.problem.value_dim : params.problem.key_dim;
  cutlass::arch::wait_on_dependent_grids();
  if (row >= rows || column >= width) return;
  const float4 sums = __ldcs(reinterpret_cast<const float4*>(workspace.dkv_accumulator) + index);
  *reinterpret_cast<uint2*>(static_cast<Element*>(is_value ? params.d_value : params.d_key) + row * width +
                            column) = {pack_pair<Element>(sums.x, sums.y),
                                       pack_pair<Element>(sums.z, sums.w)};
}

// How many words of scratch, from `claimed_tiles` on, must start at zero.
inline int64_t count_zeroed_words(const BackwardSchedule& schedule, const BackwardWorkspace& workspace) {
  const void* end =
      schedule.head_splits > 1 ? static_cast<void*>(workspace.segment_ranges) : workspace.dkv_accumulator;
  return static_cast<const int*>(end) - workspace.claimed_tiles;
}

template <class Config>
cudaError_t launch_before_backward(const BackwardParams& params, const BackwardSchedule& schedule,
                                   const DqUpkeep& upkeep, const BackwardWorkspace& workspace,
                                   cudaStream_t stream) {
  const Problem& p = params.problem;
  const int query_heads = schedule.query_heads(p);
  JFA_RETURN_IF_ERROR(launch_find_segment_ranges(p, schedule, workspace.segment_ranges, stream));
  return launch(prepare_backward<typename Config::Element, Config::kDim>,
                {SlotSpan::count(p), kHelperThreads}, stream, params, workspace,
                count_zeroed_words(schedule, workspace),
                Range{upkeep.zeroed_heads.begin * query_heads, upkeep.zeroed_heads.end * query_heads});
}

template <class Config>
cudaError_t launch_convert_dkv(const BackwardParams& params, const BackwardSchedule& schedule,
                               const BackwardWorkspace& workspace, bool overlaps_previous,
                               cudaStream_t stream) {
  if (schedule.head_splits == 1) return cudaSuccess;
  const Problem& p = params.problem;
  const int64_t rows = int64_t{p.batch} * p.keys * p.kv_heads;
  return launch(
      convert_dkv_accumulator<typename Config::Element, Config::kDim>,
      {int(divide_up(rows * Config::kDim / 2, kHelperThreads)), kHelperThreads, 0, overlaps_previous}, stream,
      params, workspace, rows);
}

template <class Config, PieceOrder Order>
cudaError_t launch_after_backward(const BackwardParams& params, const BackwardSchedule& schedule,
                                  const DqUpkeep& upkeep, const BackwardWorkspace& workspace,
                                  bool overlaps_previous, cudaStream_t stream) {
  const Problem& p = params.problem;
  JFA_RETURN_IF_ERROR(launch(convert_dq_accumulator<typename Config::Element, Config::kDim, Order>,
                             {SlotSpan::count(p), kHelperThreads, 0, overlaps_previous}, stream, params,
                             workspace,
                             upkeep.converted_heads * schedule.query_heads(p) * spans_per_head(p.queries)));
  return launch_convert_dkv<Config>(params, schedule, workspace, overlaps_previous, stream);
}

}  // namespace jfa::attention
