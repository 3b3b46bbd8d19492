// A CTA finds its own pieces, so that decoding needs no launch to plan it.
#pragma once

#include "arch/fragment.cuh"
#include "attention/decode/workspace.h"

namespace jfa::attention {

// By a whole warp. Each lane measures a run of sequences.
__device__ inline ShareStart find_share_start(const DecodeParams& params, const Shares& shares, int cta) {
  const int sequences = params.problem.batch, run = divide_up(sequences, kWarpThreads);
  const int first = lane_index() * run;
  int64_t length = 0;
#pragma unroll 1
  for (int index = first; index < smaller(first + run, sequences); ++index) {
    length += shares.length_on_line(params, index);
  }
  int64_t end = length;
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const int64_t before = __shfl_up_sync(kWholeWarp, end, distance);
    if (lane_index() >= distance) end += before;
  }
  const int64_t line_length = __shfl_sync(kWholeWarp, end, kWarpThreads - 1);
  const int64_t share_length = shares.share_length(line_length);
  const int runs_before = __popc(__ballot_sync(kWholeWarp, end <= cta / shares.team * share_length));
  return {share_length, line_length, runs_before * run, __shfl_sync(kWholeWarp, end - length, runs_before)};
}

// By a warp of each CTA.
__device__ inline void clear_padding(const DecodeParams& params, const Shares& shares, int cta) {
  const Problem& p = params.problem;
  const int32_t* starts = params.paging.query_starts;
  const int tokens = params.paging.tokens, first = starts ? clamped(starts[0], 0, tokens) : 0;
  const int owned = clamped(starts ? starts[p.batch] : p.batch, first, tokens) - first;
  const int vectors = p.heads() * p.value_dim / 8;  // Of a token.
#pragma unroll 1
  for (int i = cta; i < tokens - owned; i += shares.ctas()) {
    const int64_t token = i < first ? i : i + owned;
#pragma unroll 1
    for (int j = lane_index(); j < vectors; j += kWarpThreads) {
      static_cast<uint4*>(params.out)[token * vectors + j] = {};
      if (params.lse && j < p.heads()) params.lse[token * p.heads() + j] = -INFINITY;
    }
  }
}

// By a whole warp, whose first lane calls visit(piece) for each piece of CTA `cta`, and tells the combine
// what it has cut. Then it clears its part of the padding.
template <class Visit>
__device__ void for_each_piece(const DecodeParams& params, const Shares& shares,
                               const DecodeWorkspace& workspace, int cta, Visit visit) {
  const ShareStart start = find_share_start(params, shares, cta);
  if (lane_index() == 0) {
    if (shares.splits) workspace.cuts[cta].pieces = 0;
    shares.walk(params, cta, start, workspace.cuts + cta, visit);
  }
  __syncwarp();
  if (params.paging.table) clear_padding(params, shares, cta);
}

}  // namespace jfa::attention
