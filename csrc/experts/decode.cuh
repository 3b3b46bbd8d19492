// The products for a few unsorted choices, which are bound by reading the weights once.
//
// The weights go from global memory straight into the left operand of mma.sync, and the eight choices are the
// right one. A product may take its depth and its rows in any order, so a thread loads 8 adjacent columns at
// 4 adjacent depths, and only has to pair up the depths.
#pragma once

#include "arch/sm80/shared_matrix.cuh"
#include "experts/decode_tile.cuh"

namespace jfa::experts {

constexpr int kStrip = 64;  // The columns that one load of a warp spans.

// sums[j] += the columns 2j and 2j + 1 of `weights`, which has them at four depths, times `inputs`.
template <class Element>
__device__ __forceinline__ void add_step(float (&sums)[4][4], const uint4 (&weights)[4], uint2 inputs) {
  constexpr unsigned kEven = 0x5410, kOdd = 0x7632;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    auto pair = [&](int depth, unsigned column) {
      return __byte_perm(word_of(weights[depth], j), word_of(weights[depth + 1], j), column);
    };
    float (&c)[4] = sums[j];
    Mma<Element>::fma(c[0], c[1], c[2], c[3], pair(0, kEven), pair(0, kOdd), pair(2, kEven), pair(2, kOdd),
                      inputs.x, inputs.y, c[0], c[1], c[2], c[3]);
  }
}

template <class Entry>
__global__ void __launch_bounds__(kWarps* kWarpThreads, 2)
    decode_kernel(const __grid_constant__ DecodeParams params, const bool is_first) {
  using Element = ElementOf<Entry::kRow.dtype>;
  // A thread's loads in flight: as many as fit the registers of two CTAs an SM, on every GPU of the family.
  constexpr int kLoads = Entry::kRow.family == Family::kSm90 ? 16 : 8;
  constexpr int kTileN = Entry::kRow.tile_n, kStrips = kTileN / kStrip, kSteps = kLoads / 4 / kStrips;
  __shared__ DecodeTile tile;
  __shared__ PartialSums<kWarps, kTileN> partial_sums;
  if (!find_tile<Entry>(tile, params, is_first)) return;

  const DecodeProduct& p = is_first ? params.up : params.down;
  const int64_t stride = rhs_width(p);
  const int warp = warp_index();
  const int octet = lane_index() / 4, own_depth = lane_index() % 4 * 4, choice = tile.slots[octet];
  const Element* lhs = static_cast<const Element*>(p.lhs) + int64_t{choice / p.copies} * p.depth;
  const Element* rhs[kStrips];
  bool has_columns[kStrips];
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const int in_tile = strip * kStrip + octet * kVector;
    rhs[strip] = static_cast<const Element*>(p.rhs) +
                 (int64_t{tile.expert} * p.depth + warp * kStep + own_depth) * stride +
                 tile.column(p, in_tile);
    has_columns[strip] = tile.has_column(p, in_tile);
  }

  float sums[kStrips][4][4] = {};
  const bool has_expert = tile.has_expert;
  for (int first = warp * kStep; has_expert && first < p.depth; first += kWarps * kSteps * kStep) {
    uint4 weights[kSteps][kStrips][4];
    uint2 inputs[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int depth = first + step * kWarps * kStep + own_depth;
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        const int strip = i % kStrips, down = i / kStrips;
        weights[step][strip][down] =
            load_vector(rhs[strip] + down * stride, has_columns[strip] && depth < p.depth);
      }
#pragma unroll
      for (const Element*& next : rhs) next = jfa::sm80::opaque(next + kWarps * kStep * stride);
    }
    wait_for_previous_kernel<Entry>();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int depth = first + step * kWarps * kStep + own_depth;
      inputs[step] = choice >= 0 && depth < p.depth ? *reinterpret_cast<const uint2*>(lhs + depth) : uint2{};
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        add_step<Element>(sums[strip], weights[step][strip], inputs[step]);
    }
  }

#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip)
    store_sums(partial_sums[warp], strip * kStrip + octet * kVector, sums[strip]);
  write_tile<Entry>(p, tile, partial_sums);
}

template <class Entry>
cudaError_t launch_decode(const DecodeParams& p, const Plan&, cudaStream_t stream) {
  return launch_both<Entry>(decode_kernel<Entry>, 0, p, stream);
}

}  // namespace jfa::experts
