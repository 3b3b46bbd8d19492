// From a block of 8-bit keys or values, as TMA wrote it, to the 16-bit one that the consumers read.
#pragma once

#include "arch/float8.cuh"
#include "paged/sm90/loader.cuh"

namespace jfa::paged::sm90 {

constexpr int kWidenerWarps = 2;  // For the keys, and as many for the values.

template <int Keys, int Dim>
struct alignas(1024) NarrowBlock {
  static constexpr int kRowVectors = kBoxBytes / sizeof(uint4);
  uint4 boxes[divide_up(Dim, kBoxBytes)][Keys][kRowVectors];
};

// The warps take 8 rows in turn, and a lane 16 of each 64 channels. Neighbouring lanes have neighbouring
// rows, which the swizzle puts in different banks. Rows that are not `kept` become zeros.
template <class Element, int Keys, int Dim>
__device__ __forceinline__ void widen_block(SharedMatrix<Element, Keys, Dim>& to,
                                            const NarrowBlock<Keys, Dim>& from, Range kept, int warp) {
  constexpr int kBoxes = Dim / kBoxWidth, kRowsAtOnce = 8 * kWidenerWarps;
  constexpr int kVectors = 4, kRuns = kVectors / kBoxes;  // A lane's loads in flight, and their runs of rows.
  static_assert(Keys % (kRuns * kRowsAtOnce) == 0);
  const unsigned swizzle = lane_index() % 8, part = lane_index() / 8;
#pragma unroll 1
  for (int first = 8 * warp + swizzle; first < Keys; first += kRuns * kRowsAtOnce) {
    uint4 vectors[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int row = first + i / kBoxes * kRowsAtOnce, box = i % kBoxes;
      vectors[i] = kept.contains(row) ? from.boxes[box / 2][row][(box % 2 * 4 + part) ^ swizzle] : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      uint4* row = reinterpret_cast<uint4*>(to.boxes[i % kBoxes]) + (first + i / kBoxes * kRowsAtOnce) * 8;
      auto widen = [](uint32_t low, uint32_t high) {
        const uint2 first = e4m3::widen<Element>(low), second = e4m3::widen<Element>(high);
        return uint4{first.x, first.y, second.x, second.y};
      };
      row[2 * part ^ swizzle] = widen(vectors[i].x, vectors[i].y);
      row[(2 * part + 1) ^ swizzle] = widen(vectors[i].z, vectors[i].w);
    }
  }
  cutlass::arch::fence_view_async_shared();
}

}  // namespace jfa::paged::sm90
