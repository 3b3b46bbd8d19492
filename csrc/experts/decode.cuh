// The products for a few unsorted choices, which are bound by reading the weights once.
//
// There is a CTA for each choice and each tile of columns. That of an expert's first choice serves the next
// seven too, whose CTAs leave at once. Its warps share out the depth, and add their sums in a fixed order.
//
// The weights go from global memory straight into the left operand of mma.sync, and the eight choices are the
// right one. A product may take its depth and its rows in any order, so a thread loads 8 adjacent columns at
// 4 adjacent depths, and only has to pair up the depths.
//
// On Hopper the second product's CTAs start while the first's finish, and load weights until their input is
// ready. So the memory does not fall idle between the two.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "arch/sm80/shared_matrix.cuh"
#include "experts/params.h"
#include "experts/rows.h"
#include "experts/sm80/vector.cuh"
#include "grouped_gemm/gating.cuh"
#include "runtime/host_device.h"
#include "runtime/launch.h"

namespace jfa::experts {

using namespace experts::sm80;

constexpr int kWarps = 8;
constexpr int kSlots = 8;   // The choices that a CTA serves.
constexpr int kStep = 16;   // The depth of one mma.
constexpr int kStrip = 64;  // The columns that one load of a warp spans.

// Lists `own` and the next choices of its expert, or none if an earlier choice's CTA serves it. By one warp.
__device__ inline void find_choices(int (&slots)[kSlots], const int32_t* experts, int count, int own) {
  if (lane_index() < kSlots) slots[lane_index()] = -1;
  __syncwarp();
  const int expert = experts[own];
  int earlier = 0, found = 0;
  for (int choice = lane_index(); choice - lane_index() < count; choice += kWarpThreads) {
    const bool is_peer = choice < count && experts[choice] == expert;
    earlier += __popc(__ballot_sync(kWholeWarp, is_peer && choice < own));
    const unsigned later = __ballot_sync(kWholeWarp, is_peer && choice >= own);
    const int slot = found + __popc(later & ((1u << lane_index()) - 1));
    if (is_peer && choice >= own && slot < kSlots && earlier % kSlots == 0) slots[slot] = choice;
    found += __popc(later);
  }
}

// sums[j] += the columns 2j and 2j + 1 of `weights`, which has them at four depths, times `inputs`.
template <class Element>
__device__ __forceinline__ void add_step(float (&sums)[4][4], const uint4 (&weights)[4], uint2 inputs) {
  using Mma = std::conditional_t<std::is_same_v<Element, cutlass::half_t>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                 cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  constexpr unsigned kEven = 0x5410, kOdd = 0x7632;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    auto pair = [&](int depth, unsigned column) {
      return __byte_perm(word_of(weights[depth], j), word_of(weights[depth + 1], j), column);
    };
    float (&c)[4] = sums[j];
    Mma::fma(c[0], c[1], c[2], c[3], pair(0, kEven), pair(0, kOdd), pair(2, kEven), pair(2, kOdd), inputs.x,
             inputs.y, c[0], c[1], c[2], c[3]);
  }
}

// The columns of the result that a CTA makes. A gated tile has the gate in its first half.
JFA_HOST_DEVICE int tile_width(const DecodeProduct& p, int tile_n) {
  return p.gating.is_gated ? tile_n / 2 : tile_n;
}

template <class Entry>
constexpr bool kOverlaps = Entry::kRow.family == Family::kSm90;

template <class Entry>
__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (kOverlaps<Entry>) asm volatile("griddepcontrol.wait;" ::: "memory");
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

  if (is_first) {
    // Whatever the second product reads early is ready after this wait.
    wait_for_previous_kernel<Entry>();
    if constexpr (kOverlaps<Entry>) asm volatile("griddepcontrol.launch_dependents;");
  }
  const DecodeProduct& p = is_first ? params.up : params.down;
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
  __syncthreads();
  wait_for_previous_kernel<Entry>();  // Even with nothing to multiply, it must not end before that one.

  for (int i = threadIdx.x; i < kSlots * width; i += kWarps * kWarpThreads) {
    const int slot = i / width, in_tile = i % width, column = first_column + in_tile;
    if (slots[slot] < 0 || column >= p.width) continue;
    auto preactivation = [&](int half) {
      float z = 0;
#pragma unroll
      for (int each = 0; each < kWarps; ++each) z += partial_sums[each][slot][half * width + in_tile];
      if (p.bias && has_expert)
        z += float(static_cast<const Element*>(p.bias)[expert * stride + half * p.width + column]);
      return z;
    };
    float out[1] = {preactivation(0)};
    grouped::apply_function(p.gating, out);
    if (p.gating.is_gated) out[0] *= preactivation(1);
    static_cast<Element*>(p.out)[int64_t{slots[slot]} * p.width + column] = Element(out[0]);
  }
}

template <class Entry>
cudaError_t launch_decode(const DecodeParams& p, const Plan&, cudaStream_t stream) {
  for (const bool is_first : {true, false}) {
    const DecodeProduct& product = is_first ? p.up : p.down;
    const LaunchShape shape{
        .ctas = p.num_choices * divide_up(product.width, tile_width(product, Entry::kRow.tile_n)),
        .threads = kWarps * kWarpThreads,
        .overlaps_previous = kOverlaps<Entry>,
    };
    JFA_RETURN_IF_ERROR(launch(decode_kernel<Entry>, shape, stream, p, is_first));
  }
  return cudaSuccess;
}

}  // namespace jfa::experts
