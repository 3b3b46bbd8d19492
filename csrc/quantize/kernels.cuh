// The kernels of `quantize`. Each reads x from memory once: it finds a block's largest magnitude, and then
// scales and rounds the block.
#pragma once

#include "quantize/rows.h"
#include "quantize/share.cuh"
#include "runtime/launch.h"

namespace jfa::quantize {

template <class Entry>
using ShareOf = Share<Entry::kRow.dtype, Entry::kRow.thread_runs>;

template <class Entry>
using PlacesOf = Places<Entry::kRow.thread_runs>;

template <class Entry>
__global__ void __launch_bounds__(kThreads, 2) held_kernel(const __grid_constant__ Params p, const int team) {
  const int shift = __ffs(team) - 1;
  const unsigned number = blockIdx.x * (kThreads >> shift) + (threadIdx.x >> shift),
                 member = threadIdx.x & team - 1;
  const Block block(p, number);
  const PlacesOf<Entry> places(block, member, team);
  const ShareOf<Entry> share(p.x, places);
  const float scale = e4m3::scale_for(team_max(share.largest(), team));
  share.store(p.qvalue, e4m3::inverse_of(scale), places);
  if (member == 0 && block.rows > 0) p.scale[number] = scale;
}

// CTA i adds chunk i to its block's tally, and then rounds chunk i - lag. With no lag it still holds that,
// and the GPU must have room for all the CTAs of a block. Otherwise it reads the chunk again, from L2. The
// lag is then at least a block's chunks, so a CTA waits only for earlier ones, which have started and do not
// wait for it.
template <class Entry>
__global__ void __launch_bounds__(kThreads, 2)
    chunked_kernel(const __grid_constant__ Params p, const int lag) {
  const unsigned block_chunks = p.block_chunks();
  static_assert(Entry::kRow.thread_runs * kThreads == kChunkRuns);
  auto places_of = [&](unsigned chunk) {
    return PlacesOf<Entry>(Block(p, chunk / block_chunks), chunk % block_chunks * kChunkRuns + threadIdx.x,
                           kThreads);
  };

  auto places = places_of(blockIdx.x);
  ShareOf<Entry> share(p.x, places);
  const float largest = team_max(share.largest(), kThreads);
  if (threadIdx.x == 0 && blockIdx.x + lag < gridDim.x) {
    Tally& tally = p.tallies[blockIdx.x / block_chunks];
    atomicMax(&tally.largest, __float_as_uint(largest));
    __threadfence();
    atomicAdd(&tally.chunks, 1);
  }
  if (blockIdx.x < lag) return;

  const unsigned chunk = blockIdx.x - lag, number = chunk / block_chunks;
  if (lag > 0) places = places_of(chunk), share = {p.x, places};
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
  share.store(p.qvalue, inverse, places);
}

// A thread holds 8 x 8 values, and so whole runs in both directions. A warp's threads stand 4 down by 8
// across, which makes every store fill its sectors.
template <class Entry>
__global__ void __launch_bounds__(kThreads, 2) transposing_kernel(const __grid_constant__ Params p) {
  static_assert(kTransposedSide * kTransposedSide == kChunkRuns * kRun);
  const unsigned warp = threadIdx.x / kWarpThreads;
  const unsigned row = (warp / 2 * 4 + lane_index() / 8) * kRun, run = warp % 2 * 8 + lane_index() % 8;
  const Block block(p, blockIdx.x);
  const PlacesOf<Entry> places(block, row, run, /*down=*/1, /*across=*/0);
  const ShareOf<Entry> share(p.x, places);
  const float scale = e4m3::scale_for(team_max(share.largest(), kThreads)), inverse = e4m3::inverse_of(scale);
  if (threadIdx.x == 0) p.scale[blockIdx.x] = scale;
  if (p.qvalue) share.store(p.qvalue, inverse, places);
  if (places.indices[0] < 0) return;
  uint8_t* first = p.qvalue_t + block.first_transposed + int64_t{run} * kRun * p.r + row;
#pragma unroll
  for (int j = 0; j < kRun; ++j)
    *reinterpret_cast<uint2*>(first + int64_t{j} * p.r) = share.packed_column(j, inverse);
}

template <class Entry>
cudaError_t launch_quantize(const Params& p, const Plan& plan, cudaStream_t stream) {
  const int blocks = p.blocks();
  if constexpr (Entry::kRow.kind == Kind::kHeld) {
    const int team = plan.setting("team");
    return launch(held_kernel<Entry>, {divide_up(blocks, kThreads / team), kThreads}, stream, p, team);
  } else if constexpr (Entry::kRow.kind == Kind::kChunked) {
    const int lag = plan.setting("lag");
    JFA_RETURN_IF_ERROR(cudaMemsetAsync(p.tallies, 0, blocks * sizeof(Tally), stream));
    return launch(chunked_kernel<Entry>, {blocks * p.block_chunks() + lag, kThreads}, stream, p, lag);
  } else {
    return launch(transposing_kernel<Entry>, {blocks, kThreads}, stream, p);
  }
}

}  // namespace jfa::quantize
