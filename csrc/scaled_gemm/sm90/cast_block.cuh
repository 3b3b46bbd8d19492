// Quantises a block of 128 x 128 values, of which each of a CTA's 256 threads holds a square of 8 x 8.
#pragma once

#include "arch/float8.cuh"
#include "arch/fragment.cuh"
#include "scaled_gemm/params.h"

namespace jfa::scaled::sm90 {

constexpr int kSide = 8;                  // Of a square. Its rows are vectors of 16 bytes.
constexpr int kSquares = kBlock / kSide;  // Along each axis. Half a warp holds whole rows.
constexpr int kCastThreads = kSquares * kSquares;
constexpr int kCastWarps = kCastThreads / kWarpThreads;

__device__ inline int square_row() { return threadIdx.x / kSquares * kSide; }
__device__ inline int square_column() { return threadIdx.x % kSquares * kSide; }

// Where a block lies in a matrix.
struct BlockPlace {
  int index;  // Among the blocks of rows.
  int first_row, rows;
  int first_column, width;

  __device__ bool holds(int row) const {
    return square_row() + row < rows && first_column + square_column() < width;
  }

  // Of the first value in a row of this thread's square.
  __device__ int64_t offset(int row) const {
    return int64_t{first_row + square_row() + row} * width + first_column + square_column();
  }
};

union SharedBlock {
  uint4 squares[kSide][kCastThreads];  // A thread touches only its own.
  uint2 transposed[kBlock][kSquares];
};

struct SharedMaxima {
  uint4 columns[kCastWarps][kSquares];  // Each warp's largest values.
  alignas(16) float inverses[kBlock];
};

template <class Element>
__device__ __forceinline__ float value_of(uint32_t pair, int i) {
  if constexpr (std::is_same_v<Element, cutlass::half_t>) {
    return __half2float(__ushort_as_half(pair >> 16 * i));
  } else {
    return __uint_as_float(i ? pair & 0xffff0000 : pair << 16);
  }
}

template <class Element>
__device__ __forceinline__ float value_of(const uint4& vector, int i) {
  return value_of<Element>(i < 2 ? vector.x : i < 4 ? vector.y : i < 6 ? vector.z : vector.w, i % 2);
}

// The larger magnitudes of two pairs, with any sign. NaN is left out.
template <class Element>
__device__ __forceinline__ uint32_t larger_pair(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<Element, cutlass::half_t>) {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// The pair of a's larger magnitude and b's.
template <class Element>
__device__ __forceinline__ uint32_t larger_of_each(uint32_t a, uint32_t b) {
  return larger_pair<Element>(__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632));
}

// A scale for each row. `rows` is the height of the whole matrix.
template <class Element>
__device__ __forceinline__ void cast_rows(const uint4 (&square)[kSide], const BlockPlace& place, int rows,
                                          CastResult result) {
  constexpr auto larger = larger_pair<Element>;
  auto of_row = [&](const uint4& row) { return larger(larger(row.x, row.y), larger(row.z, row.w)); };
  const int own_row = threadIdx.x % kSide;  // The one whose scale this thread works out.
  uint32_t own_pair = 0;
#pragma unroll
  for (int row = 0; row < kSide; row += 2) {
    uint32_t pair = larger_of_each<Element>(of_row(square[row]), of_row(square[row + 1]));
#pragma unroll
    for (int distance = 1; distance < kSquares; distance *= 2) {
      pair = larger(pair, __shfl_xor_sync(kWholeWarp, pair, distance));
    }
    if (own_row / 2 == row / 2) own_pair = pair;
  }
  const float scale = e4m3::scale_for(fabsf(value_of<Element>(own_pair, own_row % 2)));
  const float own_inverse = e4m3::inverse_of(scale);
  if (threadIdx.x % kSquares < kSide && square_row() + own_row < place.rows) {
    result.scales[int64_t{place.first_column / kBlock} * rows + place.first_row + square_row() + own_row] =
        scale;
  }
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
    const float inverse = __shfl_sync(kWholeWarp, own_inverse, row, kSquares);
    auto x = [&](int i) { return value_of<Element>(square[row], i) * inverse; };
    const uint2 bytes{e4m3::pack(x(0), x(1), x(2), x(3)), e4m3::pack(x(4), x(5), x(6), x(7))};
    if (place.holds(row)) *reinterpret_cast<uint2*>(result.values + place.offset(row)) = bytes;
  }
}

// Writes the scales of a transposed block, one for each column or else one in all, and leaves each column's
// inverse in `shared`. It is a barrier of the CTA.
template <class Element>
__device__ __forceinline__ void find_column_scales(const uint4 (&square)[kSide], const BlockPlace& place,
                                                   bool has_one_scale, float* scales, SharedMaxima& shared) {
  auto larger = [](uint4 a, uint4 b) {
    constexpr auto pair = larger_pair<Element>;
    return uint4{pair(a.x, b.x), pair(a.y, b.y), pair(a.z, b.z), pair(a.w, b.w)};
  };
  auto of_lane = [](uint4 a, int distance) {
    auto word = [&](uint32_t x) { return __shfl_xor_sync(kWholeWarp, x, distance); };
    return uint4{word(a.x), word(a.y), word(a.z), word(a.w)};
  };
  uint4 largest = square[0];
#pragma unroll
  for (int row = 1; row < kSide; ++row) largest = larger(largest, square[row]);
  largest = larger(largest, of_lane(largest, kSquares));
  if (has_one_scale) {
    float all = 0;
#pragma unroll
    for (int i = 0; i < kSide; ++i) all = fmaxf(all, fabsf(value_of<Element>(largest, i)));
    all = __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(all)));
    const uint32_t pair = pack_pair<Element>(all, all);
    largest = {pair, pair, pair, pair};
  }
  if (lane_index() < kSquares) shared.columns[threadIdx.x / kWarpThreads][lane_index()] = largest;
  __syncthreads();

  if (const int column = threadIdx.x; column < kBlock) {
    uint32_t pair = 0;
#pragma unroll
    for (auto& of_warp : shared.columns) {
      pair = larger_pair<Element>(pair, reinterpret_cast<const uint32_t*>(of_warp)[column / 2]);
    }
    const float scale = e4m3::scale_for(fabsf(value_of<Element>(pair, column % 2)));
    shared.inverses[column] = e4m3::inverse_of(scale);
    if (has_one_scale) {
      if (column == 0)
        scales[int64_t{place.index} * divide_up(place.width, kBlock) + place.first_column / kBlock] = scale;
    } else if (place.first_column + column < place.width) {
      scales[int64_t{place.index} * place.width + place.first_column + column] = scale;
    }
  }
  __syncthreads();
}

// The transposed block goes through `block`, from which every thread must have read its square by now.
template <class Element>
__device__ __forceinline__ void cast_transposed(const uint4 (&square)[kSide], const BlockPlace& place,
                                                bool has_one_scale, CastResult result, SharedBlock& block,
                                                SharedMaxima& maxima) {
  find_column_scales<Element>(square, place, has_one_scale, result.scales, maxima);
  // The XOR spreads a warp's columns over the banks.
  auto transposed = [&](int column, int row) -> uint2& {
    return block.transposed[column][(row ^ column) / kSide];
  };
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    const float inverse = maxima.inverses[square_column() + i];
    auto x = [&](int row) { return value_of<Element>(square[row], i) * inverse; };
    transposed(square_column() + i, square_row()) = {e4m3::pack(x(0), x(1), x(2), x(3)),
                                                     e4m3::pack(x(4), x(5), x(6), x(7))};
  }
  __syncthreads();

  uint8_t* first = result.values + (int64_t{place.index} * place.width + place.first_column) * kBlock;
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    const int column = i * kSquares + threadIdx.x / kSquares, row = threadIdx.x % kSquares * kSide;
    if (place.first_column + column < place.width)
      *reinterpret_cast<uint2*>(first + column * kBlock + row) = transposed(column, row);
  }
}

}  // namespace jfa::scaled::sm90
