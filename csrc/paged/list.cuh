// The first kernel of a launch. Its first CTA lists the entries, longest first. The others clear the padding.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "arch/fragment.cuh"
#include "paged/workspace.h"
#include "runtime/launch.h"

namespace jfa::paged {

constexpr int kListThreads = 256;

// Sums over the sequences.
enum Total { kPositions, kBlocks, kVisibleBlocks, kDecodedKeys, kTotals };

// Decoding is bound by memory and prefill by the products, so in a mixed batch they run side by side. Prefill
// leaves so many SMs free that the decoding kernel's CTAs, in whole rounds, finish about when it does.
__device__ inline int count_working_ctas(const Work& work, float visible_blocks, float decoded_keys) {
  constexpr float kRowsPerLoad = 120;  // An SM loads a key in the time that it multiplies so many rows by it.
  const Schedule& s = work.schedule;
  if (decoded_keys == 0) return s.ctas;
  const float prefill = visible_blocks * s.block_keys * s.groups * s.tile_rows;
  const float decoding = decoded_keys * work.params.kv_heads * kRowsPerLoad;
  // Half of the SMs draw nearly all of the memory's bandwidth, so two rounds take little longer than one.
  const int rounds = clamped<float>(1.4f + prefill / decoding, 2, s.ctas);
  return larger(s.ctas - divide_up(s.ctas, rounds), 1);
}

// By the whole CTA. Integers give the same sums in any order.
__device__ inline void add_up(const Work& work, int64_t (&totals)[kTotals]) {
  constexpr int kWarps = kListThreads / kWarpThreads;
  __shared__ int64_t of_warps[kTotals][kWarps];
  const Params& p = work.params;
  const Schedule& schedule = work.schedule;
  int64_t own[kTotals] = {};
  for (int n = threadIdx.x; n < p.sequences; n += kListThreads) {
    const Sequence sequence = p.sequence(n);
    if (p.serves(sequence)) {
      const int64_t positions = schedule.positions(sequence), blocks = schedule.blocks(sequence);
      const int64_t middle = larger(sequence.position(sequence.queries / 2), 0) / schedule.block_keys;
      own[kPositions] += positions;
      own[kBlocks] += positions * blocks;
      own[kVisibleBlocks] += positions * smaller(blocks, middle + 1);
    } else if (sequence.queries > 0) {
      own[kDecodedKeys] += sequence.keys - sequence.first_key();
    }
  }
#pragma unroll
  for (int i = 0; i < kTotals; ++i) {
    for (int step = 1; step < kWarpThreads; step *= 2) own[i] += __shfl_xor_sync(kWholeWarp, own[i], step);
    if (lane_index() == 0) of_warps[i][threadIdx.x / kWarpThreads] = own[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTotals; ++i) {
    totals[i] = 0;
    for (int64_t part : of_warps[i]) totals[i] += part;
  }
}

// A counting sort by the power of two of a tile's blocks, with the split sequences first. The order within a
// bucket varies from run to run, and changes no result.
__device__ inline void list_entries(const Work& work) {
  __shared__ int buckets[kWarpThreads];  // Their sizes, and then where their next entries go.
  const Params& p = work.params;
  const Schedule& schedule = work.schedule;
  if (threadIdx.x < kWarpThreads) buckets[threadIdx.x] = 0;
  int64_t totals[kTotals];
  add_up(work, totals);
  // Only sequences that overlap can have more positions than there is room for. Then nothing is listed.
  const bool fits = totals[kPositions] <= schedule.most_entries - schedule.most_split_entries;
  const int split_blocks = schedule.split_blocks(fits ? totals[kBlocks] : 0);

  // The first pass counts, and the second writes.
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    for (int n = threadIdx.x; fits && n < p.sequences; n += kListThreads) {
      const Sequence sequence = p.sequence(n);
      if (!p.serves(sequence)) continue;
      const int blocks = schedule.blocks(sequence), splits = schedule.count_splits(blocks, split_blocks);
      const int entries = splits * schedule.positions(sequence);
      const int first = atomicAdd(&buckets[splits > 1 ? 0 : __clz(blocks)], entries);
      for (int i = 0; pass == 1 && i < entries; ++i) work.workspace.entries[first + i] = {n, first, splits};
    }
    __syncthreads();
    if (pass == 0 && threadIdx.x < kWarpThreads) {
      int first = 0, all = 0;
      for (int i = 0; i < kWarpThreads; ++i) all += buckets[i], first += i < threadIdx.x ? buckets[i] : 0;
      if (threadIdx.x == 0) {
        const int ctas = count_working_ctas(work, totals[kVisibleBlocks], totals[kDecodedKeys]);
        *work.workspace.counts = {all * schedule.groups, buckets[0] * schedule.groups, ctas - schedule.ctas,
                                  ctas};
      }
      __syncwarp();
      buckets[threadIdx.x] = first;
    }
    __syncthreads();
  }
}

// By `threads` threads, each of which has its own `thread`.
__device__ inline void clear_padding(const Params& p, int thread, int threads) {
  const int64_t vectors = p.heads() * int64_t{p.value_dim / 8};  // Of a token.
  for (const Range tokens : {Range{0, p.start(0)}, Range{p.start(p.sequences), p.tokens}}) {
    for (int64_t i = tokens.begin * vectors + thread; i < tokens.end * vectors; i += threads) {
      static_cast<uint4*>(p.out)[i] = {};
    }
    for (int i = tokens.begin * p.heads() + thread; p.lse && i < tokens.end * p.heads(); i += threads) {
      p.lse[i] = -INFINITY;
    }
  }
}

static __global__ void __launch_bounds__(kListThreads) list_tiles(const __grid_constant__ Work work) {
  cutlass::arch::wait_on_dependent_grids();  // First, so that later kernels find all earlier ones finished.
  cutlass::arch::launch_dependent_grids();
  if (blockIdx.x == 0) return list_entries(work);
  clear_padding(work.params, (blockIdx.x - 1) * kListThreads + threadIdx.x, (gridDim.x - 1) * kListThreads);
}

static cudaError_t launch_list(const Work& work, bool overlaps_previous, cudaStream_t stream) {
  const int clearing_ctas = work.params.clears_padding ? smaller(work.params.tokens, work.schedule.ctas) : 0;
  return launch(list_tiles, {1 + clearing_ctas, kListThreads, 0, overlaps_previous}, stream, work);
}

}  // namespace jfa::paged
