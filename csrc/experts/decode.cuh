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
  __shared__ int slots[kSlots];
  __shared__ float partial_sums[kWarps][kSlots][kTileN + 1];

  const DecodeProduct& p = begin_product<Entry>(params, is_first);
  const int width = tile_width(p, kTileN), tiles = divide_up(p.width, width);
  const int first_column = blockIdx.x % tiles * width, own = blockIdx.x / tiles, expert = params.experts[own];
  const int warp = warp_index();
  if (warp == 0) find_choices(slots, params.experts, params.num_choices, own);
  __syncthreads();
  if (slots[0] < 0) return;

  const bool has_expert = unsigned(expert) < params.num_experts;
  const int64_t stride = p.gating.is_gated ? 2 * p.width : p.width;
  const int octet = lane_index() / 4, own_depth = lane_index() % 4 * 4, choice = slots[octet];
  const Element* lhs = static_cast<const Element*>(p.lhs) + int64_t{choice / p.copies} * p.depth;
  const Element* rhs[kStrips];
  bool has_columns[kStrips];
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const int in_tile = strip * kStrip + octet * kVector, column = first_column + in_tile % width;
    rhs[strip] = static_cast<const Element*>(p.rhs) +
                 (int64_t{expert} * p.depth + warp * kStep + own_depth) * stride + in_tile / width * p.width +
                 column;
    has_columns[strip] = column < p.width;
  }

  float sums[kStrips][4][4] = {};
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
  for (int i = 0; i < 16 * kStrips; ++i) {
    const int strip = i / 16, j = i / 4 % 4, c = i % 4;
    partial_sums[warp][lane_index() % 4 * 2 + c % 2][strip * kStrip + octet * kVector + 2 * j + c / 2] =
        sums[strip][j][c];
  }
  write_tile<Entry>(p, partial_sums, slots, expert, has_expert, first_column);
}

template <class Entry>
cudaError_t launch_decode(const DecodeParams& p, const Plan&, cudaStream_t stream) {
  return launch_both<Entry>(decode_kernel<Entry>, 0, p, stream);
}

}  // namespace jfa::experts
