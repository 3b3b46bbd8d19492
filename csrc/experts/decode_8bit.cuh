// The products for a few unsorted choices on 8-bit weights. They are widened exactly, and each step's product
// is scaled in float32.
//
// As in decode.cuh, the weights are the left operand of mma.sync, and a thread takes 16 bytes at 4 adjacent
// depths. Widening needs the registers in which that kernel awaits its loads, so here they wait in shared
// memory. A warp reads back only what it copied, which takes no barrier.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "arch/float8.cuh"
#include "experts/decode_tile.cuh"

namespace jfa::experts {

constexpr int kOwnColumns = 16;
constexpr int kWarpColumns = 8 * kOwnColumns;  // The warps of a wider tile stand side by side.

// One step of one warp. The inputs and scales travel with the weights: an ordinary load would queue behind
// all the copies in flight.
struct WarpStage {
  uint4 weights[4][kWarpThreads];
  uint2 inputs[kWarpThreads];
  float scales[kWarpThreads];
};

template <class Entry>
union Shared8Bit {
  static constexpr int kWarpsAcross = Entry::kRow.tile_n / kWarpColumns, kWarpsDown = kWarps / kWarpsAcross;
  WarpStage stages[kWarps][Entry::kRow.stages];
  float partial_sums[kWarpsDown][kSlots][Entry::kRow.tile_n + 1];
};

// Writes zeros unless it `exists`.
template <class T>
__device__ __forceinline__ void start_copy(T& to, const void* from, bool exists) {
  cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<T>::copy(*static_cast<const T*>(from), to, exists);
}

// Likewise for weights, which are read once. As in load_vector, L2 fetches 256 bytes around them.
__device__ __forceinline__ void start_weights_copy(uint4& to, const void* from, bool exists) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  const uint32_t address = cute::cast_smem_ptr_to_uint(&to);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(address),
               "l"(from), "r"(exists ? 16 : 0), "l"(policy)
               : "memory");
}

// Where a stage has the weights of an eighth of the columns and a quarter of the depths. A thread copies
// others than it multiplies, since cp.async fetches a sector twice unless neighbours share it. The XOR keeps
// both patterns free of bank conflicts.
__device__ inline int place_of(int octet, int quarter) { return 8 * quarter + (octet ^ 2 * quarter); }

// sums += scale * the columns `Byte` and the next of `words`, which has them at four depths, times `inputs`.
template <class Element, int Byte>
__device__ __forceinline__ void add_scaled(float (&sums)[4], const uint4& words, uint2 inputs, float scale) {
  auto even = e4m3::widen_pair<Element, Byte, Byte + 4>, odd = e4m3::widen_pair<Element, Byte + 1, Byte + 5>;
  float c[4];
  Mma<Element>::fma(c[0], c[1], c[2], c[3], even(words.x, words.y), odd(words.x, words.y),
                    even(words.z, words.w), odd(words.z, words.w), inputs.x, inputs.y, 0, 0, 0, 0);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(scale, c[i], sums[i]);
}

// sums[j] has the thread's columns 2j and 2j + 1, for two of the choices.
template <class Element>
__device__ __forceinline__ void add_stage(float (&sums)[kOwnColumns / 2][4], const WarpStage& stage) {
  const int place = place_of(lane_index() / 4, lane_index() % 4);
  const uint4 weights[4] = {stage.weights[0][place], stage.weights[1][place], stage.weights[2][place],
                            stage.weights[3][place]};
  const uint2 inputs = stage.inputs[lane_index()];
  const float scale = stage.scales[lane_index()];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const uint4 words{word_of(weights[0], j), word_of(weights[1], j), word_of(weights[2], j),
                      word_of(weights[3], j)};
    add_scaled<Element, 0>(sums[2 * j], words, inputs, scale);
    add_scaled<Element, 2>(sums[2 * j + 1], words, inputs, scale);
  }
}

template <class Entry>
__global__ void __launch_bounds__(kWarps* kWarpThreads, 2)
    decode_8bit_kernel(const __grid_constant__ DecodeParams params, const bool is_first) {
  using Element = ElementOf<Entry::kRow.dtype>;
  using Shared = Shared8Bit<Entry>;
  constexpr int kStages = Entry::kRow.stages;
  constexpr int kStride = Shared::kWarpsDown * kStep;  // The depth from one of a warp's steps to the next.
  extern __shared__ __align__(128) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  __shared__ int slots[kSlots];

  const DecodeProduct& p = begin_product<Entry>(params, is_first);
  const int width = tile_width(p, Entry::kRow.tile_n), tiles = divide_up(p.width, width);
  const int first_column = blockIdx.x % tiles * width, own = blockIdx.x / tiles, expert = params.experts[own];
  const int warp = warp_index();
  if (warp == 0) find_choices(slots, params.experts, params.num_choices, own);
  __syncthreads();
  if (slots[0] < 0) return;

  const bool has_expert = unsigned(expert) < params.num_experts;
  const int octet = lane_index() / 4, quarter = lane_index() % 4, choice = slots[octet];
  const int copied_octet = lane_index() % 8, copied_quarter = lane_index() / 8;
  auto in_tile = [&](int octet) { return warp % Shared::kWarpsAcross * kWarpColumns + octet * kOwnColumns; };
  auto column = [&](int octet) {
    return in_tile(octet) / width * p.width + first_column + in_tile(octet) % width;
  };
  auto end_for = [&](bool exists) { return has_expert && exists ? p.depth : 0; };
  auto has_column = [&](int octet) { return first_column + in_tile(octet) % width < p.width; };

  const int share = warp / Shared::kWarpsAcross, first_depth = share * kStep;
  const int weights_end = end_for(has_column(copied_octet)), scales_end = end_for(has_column(octet)),
            inputs_end = end_for(choice >= 0);
  const int64_t stride = p.gating.is_gated ? 2 * p.width : p.width;
  const int scales_across = divide_up<int>(stride, kScaleBlock);
  const Element* lhs =
      static_cast<const Element*>(p.lhs) + int64_t{choice / p.copies} * p.depth + 4 * quarter;
  const uint8_t* rhs = static_cast<const uint8_t*>(p.rhs) +
                       (int64_t{expert} * p.depth + first_depth + 4 * copied_quarter) * stride +
                       column(copied_octet);
  const float* scales = p.scale + int64_t{expert} * divide_up(p.depth, kScaleBlock) * scales_across +
                        column(octet) / kScaleBlock;

  auto copy_weights = [&](WarpStage& stage, int depth) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      start_weights_copy(stage.weights[i][place_of(copied_octet, copied_quarter)], rhs + i * stride,
                         depth < weights_end);
    rhs += kStride * stride;
    start_copy(stage.scales[lane_index()], scales + int64_t{depth / kScaleBlock} * scales_across,
               depth < scales_end);
  };
  auto copy_inputs = [&](WarpStage& stage, int depth) {
    start_copy(stage.inputs[lane_index()], lhs + depth, depth < inputs_end);
    cute::cp_async_fence();
  };

  WarpStage(&stages)[kStages] = shared.stages[warp];
  if (is_first) {
#pragma unroll
    for (int i = 0; i < kStages; ++i)
      copy_weights(stages[i], first_depth + i * kStride), copy_inputs(stages[i], first_depth + i * kStride);
  } else {
#pragma unroll
    for (int i = 0; i < kStages; ++i) copy_weights(stages[i], first_depth + i * kStride);
    wait_for_previous_kernel<Entry>();
#pragma unroll
    for (int i = 0; i < kStages; ++i) copy_inputs(stages[i], first_depth + i * kStride);
  }

  float sums[kOwnColumns / 2][4] = {};
#pragma unroll 1
  for (int depth = first_depth, i = 0; depth < end_for(true);
       depth += kStride, i = i + 1 < kStages ? i + 1 : 0) {
    cute::cp_async_wait<kStages - 1>();
    __syncwarp();
    add_stage<Element>(sums, stages[i]);
    __syncwarp();
    if (const int ahead = depth + kStages * kStride; ahead < p.depth) {
      copy_weights(stages[i], ahead), copy_inputs(stages[i], ahead);
    } else {
      cute::cp_async_fence();
    }
  }

  cute::cp_async_wait<0>();
  __syncthreads();  // The sums take the place of the stages.
#pragma unroll
  for (int i = 0; i < 2 * kOwnColumns; ++i)
    shared.partial_sums[share][2 * quarter + i % 2][in_tile(octet) + i / 2] = sums[i / 4][i % 4];
  write_tile<Entry>(p, shared.partial_sums, slots, expert, has_expert, first_column);
}

template <class Entry>
cudaError_t launch_decode_8bit(const DecodeParams& p, const Plan&, cudaStream_t stream) {
  static_assert(sizeof(Shared8Bit<Entry>) + 1024 <= kMaxSm80SharedBytes);
  return launch_both<Entry>(decode_8bit_kernel<Entry>, sizeof(Shared8Bit<Entry>), p, stream);
}

}  // namespace jfa::experts
