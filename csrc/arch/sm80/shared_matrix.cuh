// Swizzled tiles in shared memory, and the asynchronous copies that fill them.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/swizzle.hpp>

#include "arch/row_writer.cuh"

namespace jfa::sm80 {

// Copies and loads move runs of 8 elements, 16 bytes. A line of 8 runs spans all the banks.
constexpr int kLineBytes = 128;

// Hides what the compiler knows of an address. It would otherwise merge the constants that are added later,
// and keep a register for each sum, where one register and immediate offsets do.
__device__ __forceinline__ unsigned opaque(unsigned offset) {
  asm("" : "+r"(offset));
  return offset;
}

template <class T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// A window on a tile, as a product's operand. Unless `Transposed`, the product sums over the tile's columns.
template <class Matrix, bool Transposed>
struct SharedOperand {
  const Matrix& matrix;
  int first_row, first_column;  // Multiples of 8.
};

// A row-major matrix, stored as boxes of 64 columns one after another. A row of a box is one line, so a
// column would lie in one bank. The swizzle, an XOR of the run's index with the row's, spreads it over all of
// them.
template <class Element_, int Rows, int Columns>
class alignas(kLineBytes) SharedMatrix {
 public:
  using Element = Element_;
  static constexpr int kRows = Rows, kColumns = Columns;
  static_assert(Rows % 8 == 0 && Columns % 64 == 0);

  // The run that starts at (row + down, column + across). Only `row` and `column` should vary between
  // threads: an unrolled loop's steps then cost an XOR that is hoisted, and an immediate offset.
  // `down` is a multiple of 8, and adding `across` to `column` must not carry.
  __device__ __forceinline__ const cute::uint128_t& vector(unsigned row, unsigned column, int down = 0,
                                                           int across = 0) const {
    const unsigned start =
        column / 64 * kBoxBytes + cute::Swizzle<3, 4, 3>::apply(row * kLineBytes + column % 64 * 2);
    return *reinterpret_cast<const cute::uint128_t*>(bytes_ + opaque(start ^ across % 64 * 2) +
                                                     (across / 64 * kBoxBytes + down * kLineBytes));
  }
  __device__ __forceinline__ cute::uint128_t& vector(unsigned row, unsigned column, int down = 0,
                                                     int across = 0) {
    return const_cast<cute::uint128_t&>(
        static_cast<const SharedMatrix*>(this)->vector(row, column, down, across));
  }

  // The rows from `first` on, for a product that sums over the columns.
  __device__ SharedOperand<SharedMatrix, false> rows(int first = 0) const { return {*this, first, 0}; }

  // The columns from `first` on, for a product that sums over the rows from `first_row` on. `first` is a
  // multiple of the number of columns that the product takes.
  __device__ SharedOperand<SharedMatrix, true> columns(int first = 0, int first_row = 0) const {
    return {*this, first_row, first};
  }

 private:
  static constexpr int kBoxBytes = Rows * kLineBytes;
  char bytes_[Rows * Columns * sizeof(Element)];
};

// Starts to copy 16 bytes from global memory, or to write zeros if they do not exist.
__device__ __forceinline__ void start_copy(cute::uint128_t& to, const void* from, bool exists = true) {
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(*static_cast<const cute::uint128_t*>(from), to,
                                                               exists);
}

// Starts to fill a matrix, by all `Threads` of the CTA. Row i comes from address(i), a RowAddress. Rows that
// do not exist and columns past `width` become zeros, so a kernel serves any width up to its own.
template <int Threads, class Matrix, class Address>
__device__ __forceinline__ void start_copy(Matrix& to, int width, Address address) {
  constexpr int kRowsAtOnce = Threads / 8;
  static_assert(Matrix::kRows % kRowsAtOnce == 0);
  const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
#pragma unroll
  for (int down = 0; down < Matrix::kRows; down += kRowsAtOnce) {
    const auto from = address(row + down);
    const auto* first_vector = opaque(opaque(from.start) + column);
#pragma unroll
    for (int across = 0; across < Matrix::kColumns; across += 64) {
      start_copy(to.vector(row, column, down, across), first_vector + across,
                 from.exists & (column < width - across));
    }
  }
}

// Writes a warp's 16 rows into a tile. `row` is a multiple of 8, and `column` of `Columns`.
template <class Matrix, int Columns>
__device__ __forceinline__ void store_fragment(
    Matrix& to, int row, int column, const PackedFragment<typename Matrix::Element, Columns>& from) {
#pragma unroll
  for (int i = 0; i < Columns / 4; ++i) {
    auto& vector = to.vector(row + fragment_row(0), column, i % 2 * 8, i / 2 * 8);
    reinterpret_cast<uint32_t*>(&vector)[lane_index() % 4] = from.words[i];
  }
}

// Waits until the copies of every thread have landed. It is a barrier too: every warp has then finished with
// what it read before, and that may be overwritten.
__device__ __forceinline__ void finish_copies() {
  cute::cp_async_wait<0>();
  __syncthreads();
}

}  // namespace jfa::sm80
