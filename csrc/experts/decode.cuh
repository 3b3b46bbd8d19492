// The products for a few unsorted choices on 8-bit weights. They are widened exactly, and each step's product
// is scaled in float32.
//
// As in decode.cuh, the weights are the left operand of mma.sync, and a thread loads 16 bytes at 4 adjacent
// depths. Widening needs the registers in which that kernel awaits its loads, so here they wait in shared
// memory. Each thread reads back only what it copied, which takes no barrier.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "arch/float8.cuh"
#include "experts/decode_tile.cuh"

namespace jfa::experts {

constexpr int kOwnColumns = 16;
constexpr int kWarpColumns = 8 * kOwnColumns;  // The warps of a wider tile stand side by side.

template <class Entry>
union Shared8Bit {
  static constexpr int kWarpsAcross = Entry::kRow.tile_n / kWarpColumns, kWarpsDown = kWarps / kWarpsAcross;
  uint4 stages[Entry::kRow.stages][4][kWarps * kWarpThreads];
  PartialSums<kWarpsDown, Entry::kRow.tile_n> partial_sums;
};

// As load_vector, but into shared memory.
__device__ __forceinline__ void start_vector_copy(uint4& to, const void* from, bool exists) {
  asm volatile(
      "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(cute::cast_smem_ptr_to_uint(&to)),
      "l"(from), "r"(exists ? 16 : 0)
      : "memory");
}

// sums += scale * the columns `Byte` and the next of `words`, which has them at four depths, times `inputs`.
template <class Element, int Byte>
__device__ __forceinline__ void add_scaled(float (&sums)[4], const uint4& words, uint2 inputs, float scale) {
  float c[4];
  Mma<Element>::fma(c[0], c[1], c[2], c[3], e4m3::widen_pair<Element, Byte, Byte + 4>(words.x, words.y),
                    e4m3::widen_pair<Element, Byte + 1, Byte + 5>(words.x, words.y),
                    e4m3::widen_pair<Element, Byte, Byte + 4>(words.z, words.w),
                    e4m3::widen_pair<Element, Byte + 1, Byte + 5>(words.z, words.w), inputs.x, inputs.y, 0, 0,
                    0, 0);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(scale, c[i], sums[i]);
}

template <class Entry>
__global__ void __launch_bounds__(kWarps* kWarpThreads, Entry::kRow.stages > 4 ? 2 : 3)
    decode_8bit_kernel(const __grid_constant__ DecodeParams params, const bool is_first) {
  using Element = ElementOf<Entry::kRow.dtype>;
  using Shared = Shared8Bit<Entry>;
  constexpr int kStages = Entry::kRow.stages;
  constexpr int kStride = Shared::kWarpsDown * kStep;  // The depth from one of a warp's steps to the next.
  extern __shared__ __align__(16) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  __shared__ DecodeTile tile;
  if (!find_tile<Entry>(tile, params, is_first)) return;

  const DecodeProduct& p = is_first ? params.up : params.down;
  const int share = warp_index() / Shared::kWarpsAcross, octet = lane_index() / 4, choice = tile.slots[octet];
  const int in_tile = warp_index() % Shared::kWarpsAcross * kWarpColumns + octet * kOwnColumns;
  const int column = tile.column(p, in_tile), first_depth = share * kStep + lane_index() % 4 * 4;
  const int end = warp_uniform(tile.has_expert) ? p.depth : 0,
            own_end = tile.has_column(p, in_tile) ? end : 0;
  const int64_t stride = rhs_width(p);
  const int scales_across = divide_up<int>(stride, kScaleBlock);
  const Element* lhs = static_cast<const Element*>(p.lhs) + int64_t{choice / p.copies} * p.depth;
  const float* scales =
      p.scale + int64_t{tile.expert} * divide_up(p.depth, kScaleBlock) * scales_across + column / kScaleBlock;
  const uint8_t* next =
      static_cast<const uint8_t*>(p.rhs) + (int64_t{tile.expert} * p.depth + first_depth) * stride + column;

  auto start_copies = [&](int stage, int depth) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      start_vector_copy(shared.stages[stage][i][threadIdx.x], next + i * stride, depth < own_end);
    cute::cp_async_fence();
    next += kStride * stride;
  };
  auto load_scale = [&](int depth) {
    return depth < own_end ? __ldg(scales + unsigned(depth) / kScaleBlock * int64_t{scales_across}) : 0;
  };
  auto load_inputs = [&](int depth) {
    return choice >= 0 && depth < end ? *reinterpret_cast<const uint2*>(lhs + depth) : uint2{};
  };

  float next_scale = load_scale(first_depth);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) start_copies(stage, first_depth + stage * kStride);
  wait_for_previous_kernel<Entry>();
  uint2 next_inputs = load_inputs(first_depth);

  // The depth is a multiple of kStep, so the threads of a warp leave together.
  float sums[kOwnColumns / 2][4] = {};
#pragma unroll 1
  for (int depth = first_depth, stage = 0; depth < end;
       depth += kStride, stage = stage + 1 < kStages ? stage + 1 : 0) {
    const float scale = next_scale;
    const uint2 inputs = next_inputs;
    next_scale = load_scale(depth + kStride);
    next_inputs = load_inputs(depth + kStride);
    cute::cp_async_wait<kStages - 1>();
    uint4 weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i] = shared.stages[stage][i][threadIdx.x];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint4 words{word_of(weights[0], j), word_of(weights[1], j), word_of(weights[2], j),
                        word_of(weights[3], j)};
      add_scaled<Element, 0>(sums[2 * j], words, inputs, scale);
      add_scaled<Element, 2>(sums[2 * j + 1], words, inputs, scale);
    }
    start_copies(stage, depth + kStages * kStride);
  }

  cute::cp_async_wait<0>();
  __syncthreads();  // The sums take the place of the stages.
  store_sums(shared.partial_sums[share], in_tile, sums);
  write_tile<Entry>(p, tile, shared.partial_sums);
}

template <class Entry>
cudaError_t launch_decode_8bit(const DecodeParams& p, const Plan&, cudaStream_t stream) {
  static_assert(sizeof(Shared8Bit<Entry>) < kMaxSm80SharedBytes);
  return launch_both<Entry>(decode_8bit_kernel<Entry>, sizeof(Shared8Bit<Entry>), p, stream);
}

}  // namespace jfa::experts
