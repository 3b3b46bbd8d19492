// What the decoding kernels for 16-bit and 8-bit weights share: a CTA's tile, its epilogue, and the launches.
//
// There is a CTA for each choice and each tile of columns. That of an expert's first choice serves the next
// seven too, whose CTAs leave at once. Its warps share out the depth, and add their sums in a fixed order.
//
// On Hopper the second product's CTAs start while the first's finish, and load weights until their input is
// ready. So the memory does not fall idle between the two.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "experts/params.h"
#include "experts/rows.h"
#include "experts/sm80/vector.cuh"
#include "grouped_gemm/gating.cuh"
#include "runtime/host_device.h"
#include "runtime/launch.h"

namespace jfa::experts {

using namespace experts::sm80;

constexpr int kWarps = 8;
constexpr int kSlots = 8;  // The choices that a CTA serves.
constexpr int kStep = 16;  // The depth of one mma.

template <class Element>
using Mma = std::conditional_t<std::is_same_v<Element, cutlass::half_t>, cute::SM80_16x8x16_F32F16F16F32_TN,
                               cute::SM80_16x8x16_F32BF16BF16F32_TN>;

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

// The columns of the result that a CTA makes. A gated tile has the gate in its first half.
JFA_HOST_DEVICE int tile_width(const DecodeProduct& p, int tile_n) {
  return p.gating.is_gated ? tile_n / 2 : tile_n;
}

__device__ inline int64_t rhs_width(const DecodeProduct& p) {
  return p.gating.is_gated ? 2 * p.width : p.width;
}

template <class Entry>
constexpr bool kOverlaps = Entry::kRow.family == Family::kSm90;

template <class Entry>
__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (kOverlaps<Entry>) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// It lies in shared memory, so that it takes no registers during the products.
struct DecodeTile {
  int slots[kSlots];        // The choices, or -1.
  int first_column, width;  // Of the result.
  int expert;
  bool has_expert;

  // Of rhs, for a column of the tile.
  __device__ int column(const DecodeProduct& p, int in_tile) const {
    return in_tile / width * p.width + first_column + in_tile % width;
  }
  __device__ bool has_column(const DecodeProduct& p, int in_tile) const {
    return first_column + in_tile % width < p.width;
  }
};

// By the whole CTA. False if it has nothing to do.
template <class Entry>
__device__ __forceinline__ bool find_tile(DecodeTile& tile, const DecodeParams& params, bool is_first) {
  if (is_first) {
    // Whatever the second product reads early is ready after this wait.
    wait_for_previous_kernel<Entry>();
    if constexpr (kOverlaps<Entry>) asm volatile("griddepcontrol.launch_dependents;");
  }
  const DecodeProduct& p = is_first ? params.up : params.down;
  if (warp_index() == 0) {
    const int width = tile_width(p, Entry::kRow.tile_n), tiles = divide_up(p.width, width);
    const int own = blockIdx.x / tiles, expert = params.experts[own];
    find_choices(tile.slots, params.experts, params.num_choices, own);
    if (lane_index() == 0) {
      tile.first_column = blockIdx.x % tiles * width, tile.width = width;
      tile.expert = expert, tile.has_expert = unsigned(expert) < params.num_experts;
    }
  }
  __syncthreads();
  return tile.slots[0] >= 0;
}

// The sums over each warp's share of the depth. The padding spreads the choices over the banks.
template <int Shares, int TileN>
using PartialSums = float[Shares][kSlots][TileN + 1];

// sums[j] has the columns `column` + 2j and the next, for two of the choices.
template <int Pitch, int Pairs>
__device__ __forceinline__ void store_sums(float (&to)[kSlots][Pitch], int column,
                                           const float (&sums)[Pairs][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Pairs; ++i) to[lane_index() % 4 * 2 + i % 2][column + i / 2] = sums[i / 4][i % 4];
}

// By the whole CTA, once each warp has stored its sums.
template <class Entry, int Shares>
__device__ __forceinline__ void write_tile(const DecodeProduct& p, const DecodeTile& tile,
                                           const PartialSums<Shares, Entry::kRow.tile_n>& partial_sums) {
  using Element = ElementOf<Entry::kRow.dtype>;
  __syncthreads();
  wait_for_previous_kernel<Entry>();  // Even with nothing to multiply, it must not end before that one.

  const int width = tile.width;
  for (int i = threadIdx.x; i < kSlots * width; i += kWarps * kWarpThreads) {
    const int slot = i / width, in_tile = i % width, column = tile.first_column + in_tile;
    if (tile.slots[slot] < 0 || column >= p.width) continue;
    auto preactivation = [&](int half) {
      float z = 0;
#pragma unroll
      for (int each = 0; each < Shares; ++each) z += partial_sums[each][slot][half * width + in_tile];
      if (p.bias && tile.has_expert)
        z += float(static_cast<const Element*>(p.bias)[tile.expert * rhs_width(p) + half * p.width + column]);
      return z;
    };
    float out[1] = {preactivation(0)};
    grouped::apply_function(p.gating, out);
    if (p.gating.is_gated) out[0] *= preactivation(1);
    static_cast<Element*>(p.out)[int64_t{tile.slots[slot]} * p.width + column] = Element(out[0]);
  }
}

template <class Entry>
cudaError_t launch_both(void (*kernel)(DecodeParams, bool), size_t shared_bytes, const DecodeParams& p,
                        cudaStream_t stream) {
  for (const bool is_first : {true, false}) {
    const DecodeProduct& product = is_first ? p.up : p.down;
    const LaunchShape shape{
        .ctas = p.num_choices * divide_up(product.width, tile_width(product, Entry::kRow.tile_n)),
        .threads = kWarps * kWarpThreads,
        .shared_bytes = shared_bytes,
        .overlaps_previous = kOverlaps<Entry>,
    };
    JFA_RETURN_IF_ERROR(launch(kernel, shape, stream, p, is_first));
  }
  return cudaSuccess;
}

}  // namespace jfa::experts
