// An 8-bit WGMMA cannot transpose an operand, so a small kernel first writes the values with their keys
// contiguous, block by block, as the main kernel wants them in shared memory.
#pragma once

#include <cutlass/arch/grid_dependency_control.h>

#include "arch/sm90/wgmma8.cuh"
#include "attention/forward/fp8/params.h"
#include "runtime/launch.h"

namespace jfa::attention::fp8 {

// A vector is one channel of a group of 16 keys. Its word t holds keys 2t, 2t + 1, 2t + 8 and 2t + 9: those
// whose scores thread t of a quad has, so that the weights are packed with no shuffle.
constexpr int kGroupKeys = 16;

template <int Keys, int Dim>
struct alignas(1024) TurnedValues {
  uint4 vectors[Keys / kGroupKeys][Dim];

  // For the k-th 32 keys. Eight channels of a group cover all banks, so there is no swizzle.
  __device__ uint64_t descriptor(int k) const {
    constexpr uint64_t kToNextGroup = Dim, kToNextEightChannels = 8;  // In vectors.
    const uint32_t first = (cute::cast_smem_ptr_to_uint(this) & 0x3ffff) / sizeof(uint4);
    return kToNextEightChannels << 32 | (uint32_t{kToNextGroup << 16} + first + 2 * k * Dim);
  }
};

// Issues out = weights values, or adds that.
template <int Keys, int Dim>
__device__ __forceinline__ void issue_wgmma(Fragment<Dim>& out, jfa::sm90::PackedFragment8<Keys>& weights,
                                            const TurnedValues<Keys, Dim>& values, bool accumulate) {
  namespace detail = jfa::sm90::detail;
  jfa::sm90::fence_operand(weights);
  jfa::sm90::fence_operand(out);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < Keys / 32; ++k) {
    const uint32_t* words = weights.words + 4 * k;
    detail::multiply<typename detail::Atoms8<Dim>::FromRegisters>(out, std::make_index_sequence<Dim / 2>{},
                                                                  accumulate || k > 0, words[0], words[1],
                                                                  words[2], words[3], values.descriptor(k));
  }
  cute::warpgroup_commit_batch();
}

// Transposes the 4 x 4 bytes of which each word is a row.
__device__ inline uint4 transpose_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

constexpr int kTurnWarps = 8, kTurnChannels = 128;

// A warp turns 128 channels of one group, and a quad 16 of them. Warps go in the order of `value`. Keys that
// no query sees become 0, since they may hold NaN. It also zeroes the main kernel's counter of tiles.
template <int Keys, int Dim>
__global__ void __launch_bounds__(kTurnWarps* kWarpThreads)
    turn_values(const __grid_constant__ Problem problem, const __grid_constant__ Workspace workspace) {
  cutlass::arch::launch_dependent_grids();
  if (blockIdx.x == 0 && threadIdx.x == 0 && workspace.claimed_tiles) *workspace.claimed_tiles = 0;

  constexpr int kParts = Dim / kTurnChannels;
  const unsigned groups = workspace.key_blocks * (Keys / kGroupKeys);
  const unsigned warp = blockIdx.x * kTurnWarps + threadIdx.x / kWarpThreads;
  const unsigned head = warp / kParts % problem.kv_heads, row = warp / kParts / problem.kv_heads;
  const int group = row % groups, batch = row / groups;
  if (batch >= problem.batch) return;
  const Range seen = make_band(problem, batch).seen_by_any({0, problem.queries});
  // A tile that sees nothing still loads the first block.
  const int block_start = group * kGroupKeys / Keys * Keys;
  if (block_start > 0 && (seen & Range{block_start, block_start + Keys}).empty()) return;

  const int t = lane_index() % 4, channel = warp % kParts * kTurnChannels + lane_index() / 4 * 16;
  uint4 rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int key = group * kGroupKeys + fragment_column(i);
    const int64_t start =
        ((int64_t{batch} * problem.keys + key) * problem.kv_heads + head) * problem.value_dim;
    const auto* from =
        reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(problem.value) + start + channel);
    rows[i] = seen.contains(key) && channel < problem.value_dim ? __ldcs(from) : uint4{};
  }
  uint4* to = reinterpret_cast<uint4*>(workspace.turned_values) +
              ((int64_t{batch} * problem.kv_heads + head) * groups + group) * Dim + channel + t;
  to[0] = quad_transpose(transpose_bytes(rows[0].x, rows[1].x, rows[2].x, rows[3].x));
  to[4] = quad_transpose(transpose_bytes(rows[0].y, rows[1].y, rows[2].y, rows[3].y));
  to[8] = quad_transpose(transpose_bytes(rows[0].z, rows[1].z, rows[2].z, rows[3].z));
  to[12] = quad_transpose(transpose_bytes(rows[0].w, rows[1].w, rows[2].w, rows[3].w));
}

template <int Keys, int Dim>
cudaError_t launch_turn_values(const Problem& p, const Workspace& workspace, cudaStream_t stream) {
  const int64_t warps =
      int64_t{p.batch} * p.kv_heads * workspace.key_blocks * (Keys / kGroupKeys) * (Dim / kTurnChannels);
  return launch(turn_values<Keys, Dim>, {int(divide_up(warps, kTurnWarps)), kTurnWarps * kWarpThreads},
                stream, p, workspace);
}

}  // namespace jfa::attention::fp8
