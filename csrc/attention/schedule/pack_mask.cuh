// Turns a dense mask into a BlockMask in the workspace, with a bitmap of its own for each partial block.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "arch/fragment.cuh"
#include "attention/workspace.h"
#include "runtime/launch.h"

namespace jfa::attention {

constexpr int kPackThreads = 256;

// One CTA per block. A pair outside the mask repeats the nearest inside, so it makes no block partial.
template <bool RowsAreKeys>
static __global__ void __launch_bounds__(kPackThreads)
    pack_mask(const uint8_t* __restrict__ dense, const PackedMask packed) {
  cutlass::arch::launch_dependent_grids();
  constexpr int kSize = BlockMask::kSize, kWarps = kPackThreads / kWarpThreads;
  __shared__ bool pairs[kSize][kSize + 4];  // [query, key]. The padding spreads a column over the banks.

  const unsigned key_blocks = packed.key_blocks(), blocks = packed.query_blocks() * key_blocks;
  const int first_query = blockIdx.x % blocks / key_blocks * kSize,
            first_key = blockIdx.x % key_blocks * kSize;
  dense += int64_t{blockIdx.x / blocks} * packed.queries * packed.keys +
           min(first_key + int(threadIdx.x % kSize), packed.keys - 1);
  bool any = false, all = true;
#pragma unroll
  for (int query = 0; query < kSize; query += kPackThreads / kSize) {
    const int own = query + threadIdx.x / kSize;
    const bool visible = dense[int64_t{min(first_query + own, packed.queries - 1)} * packed.keys];
    pairs[own][threadIdx.x % kSize] = visible;
    any |= visible;
    all &= visible;
  }
  any = __syncthreads_or(any);
  all = __syncthreads_and(all);

  const int bitmap = !any ? BlockMask::kEmpty : all ? BlockMask::kFull : PackedMask::kFirstOwn + blockIdx.x;
  if (threadIdx.x == 0) packed.blocks[blockIdx.x] = bitmap;
  if (blockIdx.x == 0 && threadIdx.x < kSize) {
    packed.bitmaps[BlockMask::kEmpty * kSize + threadIdx.x] = 0;
    packed.bitmaps[BlockMask::kFull * kSize + threadIdx.x] = ~uint64_t{0};
  }
  if (bitmap < PackedMask::kFirstOwn) return;
  for (int row = threadIdx.x / kWarpThreads; row < kSize; row += kWarps) {
    auto half = [&](int column) -> uint64_t {
      return __ballot_sync(kWholeWarp, RowsAreKeys ? pairs[column][row] : pairs[row][column]);
    };
    const uint64_t word = half(lane_index()) | half(kWarpThreads + lane_index()) << kWarpThreads;
    if (lane_index() == 0) packed.bitmaps[int64_t{bitmap} * kSize + row] = word;
  }
}

// Points problem.mask at the result.
template <bool RowsAreKeys>
static cudaError_t launch_pack_mask(Problem& problem, const PackedMask& packed, cudaStream_t stream) {
  if (!problem.dense_mask.data) return cudaSuccess;
  problem.mask = packed.as_block_mask(problem);
  return launch(pack_mask<RowsAreKeys>, {int(packed.count), kPackThreads}, stream,
                static_cast<const uint8_t*>(problem.dense_mask.data), packed);
}

}  // namespace jfa::attention
