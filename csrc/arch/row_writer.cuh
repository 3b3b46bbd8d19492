// Writes a warp's 16 rows from registers to global memory in 16 bits, 16 bytes a thread.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "arch/fragment.cuh"

namespace jfa {

// Both writers store factors[r] times the first `width` columns (a multiple of 8) of each row at
// address(row).
template <class Element>
struct RowAddress {
  Element* start;
  bool exists;
};

// Regroups the columns through shared memory, 64 at a time.
class StagedRowWriter {
 public:
  template <class Element, int Columns, class Address>
  __device__ __forceinline__ void write(const Fragment<Columns>& from, const float (&factors)[2], int width,
                                        Address address) {
    const unsigned lane = fresh_lane_index();
    RowAddress<Element> rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = address(4 * i + lane / 8);
#pragma unroll
    for (int first = 0; first < Columns; first += 64) {
#pragma unroll
      for (int i = 0; i < 4 && first + 16 * i < Columns; ++i) {
        auto word = [&](int r, int half) {
          const int c = first / 4 + 4 * i + 2 * half;
          return pack_pair<Element>(factors[r] * from(r, c), factors[r] * from(r, c + 1));
        };
        cute::SM90_U32x4_STSM_N::copy(
            word(0, 0), word(1, 0), word(0, 1), word(1, 1),
            reinterpret_cast<cute::uint128_t&>(vector(lane % 16, 2 * i + lane / 16)));
      }
      __syncwarp();
      const int column = first + lane % 8 * 8;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 words = vector(4 * i + lane / 8, lane % 8);
        if (rows[i].exists & (column < width)) *reinterpret_cast<uint4*>(rows[i].start + column) = words;
      }
      __syncwarp();
    }
  }

 private:
  // 8 columns. The swizzle spreads a column over the banks.
  __device__ uint4& vector(int row, int index) { return vectors_[row][index ^ row % 8]; }

  uint4 vectors_[kWarpRows][8];
};

// Regroups them with shuffles: slower, for kernels with no shared memory to spare.
struct ShufflingRowWriter {
  template <class Element, int Columns, class Address>
  __device__ __forceinline__ void write(const Fragment<Columns>& from, const float (&factors)[2], int width,
                                        Address address) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowAddress<Element> row = address(fragment_row(r));
      store_words<Columns>(row.start, row.exists ? width : 0, [&](int j) {
        return pack_pair<Element>(factors[r] * from(r, 2 * j), factors[r] * from(r, 2 * j + 1));
      });
    }
  }
};

}  // namespace jfa
