// The first kernel of a launch. Its first CTA lists the entries, longest first. The others clear the padding.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "arch/fragment.cuh"
#include "paged/workspace.h"
#include "runtime/launch.h"

namespace jfa::paged {

constexpr int kListThreads = 256;

// Decoding is bound by memory and prefill by the products, so in a mixed batch they run side by side: prefill
// leaves so many SMs free that the decoding kernel's CTAs, in whole rounds, finish no later than it does.
__device__ inline int count_working_ctas(const Work& work, float prefill_blocks, float decoded_keys) {
  constexpr float kRowsPerLoad =
      100;  // A lone SM loads a key in the time that it multiplies so many rows by it.
  const Params& p = work.params;
  const Schedule& s = work.schedule;
  const float prefill = prefill_blocks * s.block_keys * s.groups * s.tile_rows;
  const float decoding = decoded_keys * p.kv_heads * (p.rows_per_load > 0 ? p.rows_per_load : kRowsPerLoad);
  if (!p.launch_beside || decoding == 0 || prefill < decoding) return s.ctas;
  return s.ctas - divide_up(s.ctas, int(fminf(1 + prefill / decoding, s.ctas)));
}

// A counting sort by the power of two of a tile's blocks, with the split sequences first. The order within a
// bucket varies from run to run, and changes no result.
__device__ inline void list_entries(const Work& work) {
  constexpr int kBuckets = 33;
  __shared__ unsigned long long all_blocks, visible_blocks, decoded_keys, sizes[kBuckets];
  __shared__ int cursors[kBuckets];
  const Params& p = work.params;
  const Schedule& schedule = work.schedule;
  auto for_each_sequence = [&](auto visit) {
    for (int n = threadIdx.x; n < p.sequences; n += kListThreads) visit(n, p.sequence(n));
    __syncthreads();
  };
  if (threadIdx.x < kBuckets) sizes[threadIdx.x] = 0;
  if (threadIdx.x == 0) all_blocks = visible_blocks = decoded_keys = 0;
  __syncthreads();

  for_each_sequence([&](int, const Sequence& sequence) {
    if (p.serves(sequence)) {
      const int64_t positions = schedule.positions(sequence), blocks = schedule.blocks(sequence);
      const int64_t middle = larger(sequence.position(sequence.queries / 2), 0) / schedule.block_keys;
      atomicAdd(&all_blocks, positions * blocks);
      atomicAdd(&visible_blocks, positions * smaller(blocks, middle + 1));
    } else if (sequence.queries > 0) {
      atomicAdd(&decoded_keys, sequence.keys - sequence.first_key());
    }
  });
  const int split_blocks = schedule.split_blocks(all_blocks);
  auto for_each_served = [&](auto visit) {
    for_each_sequence([&](int n, const Sequence& sequence) {
      if (!p.serves(sequence)) return;
      const int blocks = schedule.blocks(sequence), splits = schedule.count_splits(blocks, split_blocks);
      visit(n, splits, int64_t{splits} * schedule.positions(sequence), splits > 1 ? 0 : 1 + __clz(blocks));
    });
  };
  for_each_served([&](int, int, int64_t entries, int bucket) { atomicAdd(&sizes[bucket], entries); });

  uint64_t total = 0;
  for (int bucket = 0; bucket < kBuckets; total += sizes[bucket++]) {
    if (threadIdx.x == bucket) cursors[bucket] = total;
  }
  // Only sequences that overlap can have more entries than there is room for.
  const bool fits = total <= schedule.most_entries && sizes[0] <= schedule.most_split_entries;
  if (threadIdx.x == 0) {
    const int groups = fits ? schedule.groups : 0;
    const int ctas = count_working_ctas(work, visible_blocks, decoded_keys);
    *work.workspace.counts = {int(total) * groups, int(sizes[0]) * groups, ctas - schedule.ctas, ctas};
  }
  __syncthreads();
  if (!fits) return;
  for_each_served([&](int n, int splits, int entries, int bucket) {
    const int first = atomicAdd(&cursors[bucket], entries);
    for (int i = 0; i < entries; ++i) work.workspace.entries[first + i] = {n, first, splits};
  });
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
