// Rounds the float32 sums of d_query, in runs of slots.
#pragma once

#include "arch/fragment.cuh"
#include "attention/workspace.h"

namespace jfa::attention {

// The unit of work on a head's slots.
constexpr int kSpanSlots = 64;
static_assert(kSlotMargin % kSpanSlots == 0);

// Not counting the margin, whose sums are never read.
JFA_HOST_DEVICE int spans_per_head(int queries) {
  return divide_up(slot_count(queries) - kSlotMargin, kSpanSlots);
}

// How a 16 x 8 piece of d_query's sums lies in memory: so that one addition by a warp covers whole lines.
// Hopper adds a thread's four values at once, and earlier GPUs one.
enum class PieceOrder { kByThread, kByValue };

template <PieceOrder Order>
__device__ __forceinline__ float4 load_piece(const float4* piece) {
  if constexpr (Order == PieceOrder::kByThread) return __ldcs(piece + lane_index());
  const float* own = reinterpret_cast<const float*>(piece) + lane_index();
  return {__ldcs(own), __ldcs(own + kWarpThreads), __ldcs(own + 2 * kWarpThreads),
          __ldcs(own + 3 * kWarpThreads)};
}

// Rounds the sums of 8 slots to d_query, by a warp. It has `Columns` in flight at a time.
template <class Element, int Dim, int Columns, PieceOrder Order>
__device__ __forceinline__ void convert_dq(const BackwardParams& params, const BackwardWorkspace& workspace,
                                           int batch, int head, int first_slot) {
  const Problem& problem = params.problem;
  const int slots = slot_count(problem.queries);
  const float4* sums = reinterpret_cast<const float4*>(
                           workspace.d_query + int64_t{batch * problem.heads() + head} * slots * Dim) +
                       first_slot * 4;
  const int query = first_slot + fragment_row(0) - slot_shift(query_length(problem, batch));
  Element* row = static_cast<Element*>(params.d_query) +
                 ((int64_t{batch} * problem.queries + query) * problem.heads() + head) * problem.key_dim;
  const int width = Range{0, problem.queries}.contains(query) ? problem.key_dim : 0;

#pragma unroll 1
  for (int column = 0; column < Dim; column += Columns) {
    uint32_t words[Columns / 8];
#pragma unroll
    for (int i = 0; i < Columns / kWarpRows; ++i) {
      const float4 piece = load_piece<Order>(sums + int64_t{column / kWarpRows + i} * slots * 4);
      words[2 * i] = pack_pair<Element>(problem.scale * piece.x, problem.scale * piece.y);
      words[2 * i + 1] = pack_pair<Element>(problem.scale * piece.z, problem.scale * piece.w);
    }
#pragma unroll
    for (uint32_t& word : words) asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    store_words<Columns>(row + column, width - column, [&](int j) { return words[j]; });
  }
}

}  // namespace jfa::attention
