// The kernels of `quantize`. Each reads x from memory once: it finds a block's largest magnitude, and then
// scales and rounds the block.
#pragma once

#include "quantize/rows.h"
#include "quantize/sm80/share.cuh"
#include "runtime/launch.h"

namespace jfa::quantize::sm80 {

template <DType Type>
__global__ void __launch_bounds__(kThreads) held_kernel(const __grid_constant__ Params p, const int team) {
  const unsigned number = blockIdx.x * (kThreads / team) + threadIdx.x / team, member = threadIdx.x % team;
  const Block block(p, number);
  auto index = [&](int i) { return block.index(member + i * team); };
  const Share<Type> share(p.x, index);
  const float scale = e4m3::scale_for(team_max(share.largest(), team));
  share.store(p.qvalue, e4m3::inverse_of(scale), index);
  if (member == 0 && block.rows > 0) p.scale[number] = scale;
}

// CTA i adds chunk i to its block's tally, and then rounds chunk i - lag, which L2 still holds. The lag is at
// least a block's chunks, so a CTA waits only for earlier ones, which have started and do not wait for it.
template <DType Type>
__global__ void __launch_bounds__(kThreads) chunked_kernel(const __grid_constant__ Params p, const int lag) {
  const unsigned block_chunks = p.block_chunks();
  auto indices_of = [&](unsigned chunk) {
    const unsigned first = chunk % block_chunks * kChunkRuns + threadIdx.x;
    return
        [first, block = Block(p, chunk / block_chunks)](int i) { return block.index(first + i * kThreads); };
  };

  if (blockIdx.x + lag < gridDim.x) {
    const float largest = team_max(Share<Type>(p.x, indices_of(blockIdx.x)).largest(), kThreads);
    if (threadIdx.x == 0) {
      Tally& tally = p.tallies[blockIdx.x / block_chunks];
      atomicMax(&tally.largest, __float_as_uint(largest));
      __threadfence();
      atomicAdd(&tally.chunks, 1);
    }
  }
  if (blockIdx.x < lag) return;

  const unsigned chunk = blockIdx.x - lag, number = chunk / block_chunks;
  const auto index = indices_of(chunk);
  const Share<Type> share(p.x, index);
  __shared__ float inverse;
  if (threadIdx.x == 0) {
    // One load sees both fields at the same moment.
    const volatile uint64_t& tally = reinterpret_cast<const uint64_t&>(p.tallies[number]);
    uint64_t seen;
    do seen = tally;
    while (seen >> 32 < block_chunks);
    const float scale = e4m3::scale_for(__uint_as_float(uint32_t(seen)));
    if (chunk % block_chunks == 0) p.scale[number] = scale;
    inverse = e4m3::inverse_of(scale);
  }
  __syncthreads();
  share.store(p.qvalue, inverse, index);
}

// A thread holds 8 x 8 values, and so whole runs in both directions. A warp's threads stand 4 down by 8
// across, which makes every store fill its sectors.
template <DType Type>
__global__ void __launch_bounds__(kThreads) transposing_kernel(const __grid_constant__ Params p) {
  static_assert(kTransposedSide * kTransposedSide == kChunkRuns * kRun);
  const unsigned warp = threadIdx.x / kWarpThreads;
  const unsigned row = (warp / 2 * 4 + lane_index() / 8) * kRun, run = warp % 2 * 8 + lane_index() % 8;
  const Block block(p, blockIdx.x);
  auto index = [&](int i) { return block.index(row + i, run); };
  const Share<Type> share(p.x, index);
  const float scale = e4m3::scale_for(team_max(share.largest(), kThreads)), inverse = e4m3::inverse_of(scale);
  if (threadIdx.x == 0) p.scale[blockIdx.x] = scale;
  if (p.qvalue) share.store(p.qvalue, inverse, index);
  if (index(0) < 0) return;
  uint8_t* first = p.qvalue_t + block.first_transposed + int64_t{run} * kRun * p.r + row;
#pragma unroll
  for (int j = 0; j < kRun; ++j)
    *reinterpret_cast<uint2*>(first + int64_t{j} * p.r) = share.packed_column(j, inverse);
}

template <class Entry>
cudaError_t launch_quantize(const Params& p, const Plan& plan, cudaStream_t stream) {
  constexpr DType kType = Entry::kRow.dtype;
  const int blocks = p.blocks();
  if constexpr (Entry::kRow.kind == Kind::kHeld) {
    const int team = plan.setting("team");
    return launch(held_kernel<kType>, {divide_up(blocks, kThreads / team), kThreads}, stream, p, team);
  } else if constexpr (Entry::kRow.kind == Kind::kChunked) {
    const int lag = plan.setting("lag");
    JFA_RETURN_IF_ERROR(cudaMemsetAsync(p.tallies, 0, blocks * sizeof(Tally), stream));
    return launch(chunked_kernel<kType>, {blocks * p.block_chunks() + lag, kThreads}, stream, p, lag);
  } else {
    return launch(transposing_kernel<kType>, {blocks, kThreads}, stream, p);
  }
}

}  // namespace jfa::quantize::sm80
