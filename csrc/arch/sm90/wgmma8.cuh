// WGMMA on e4m3 numbers. It sums 32 terms at a time, and both operands must have the summed axis contiguous.
// The tensor cores keep only about 14 bits of a running sum, so a long sum is added up in parts.
#pragma once

#include "arch/sm90/wgmma.cuh"

namespace jfa::sm90 {

// One swizzled row of shared memory.
constexpr int kBoxWidth8 = 128;

// Some rows of a SharedMatrix8 of `Rows` rows, for a product that sums over `Depth` columns.
template <int Rows, int Depth>
struct SharedOperand8 {
  uint32_t address;  // In units of 16 bytes.

  // For the k-th 32 of depth: the 128-byte swizzle, with 1024 bytes from 8 rows to the next.
  __device__ uint64_t descriptor(int k) const {
    constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
    return kLayout | (address + (k / 4 * Rows * kBoxWidth8 + k % 4 * 32) / 16);
  }
};

// A row-major matrix of bytes, stored as TMA writes it: boxes of 128 columns one after another, each
// swizzled.
template <int Rows, int Columns>
struct alignas(1024) SharedMatrix8 {
  static_assert(Rows % 8 == 0 && Columns % 32 == 0);
  static constexpr int kBoxes = divide_up(Columns, kBoxWidth8);
  uint8_t boxes[kBoxes][Rows * kBoxWidth8];

  // The elements from a column up to the next multiple of 16.
  __device__ uint8_t* vector(unsigned row, unsigned column) {
    return &boxes[column / kBoxWidth8][row * kBoxWidth8 + (column % kBoxWidth8 ^ row % 8 * 16)];
  }

  // The part-th Count rows, for a product that sums over the columns.
  template <int Count = Rows>
  __device__ SharedOperand8<Rows, Columns> rows(int part = 0) {
    static_assert(Count % 8 == 0);
    constexpr uint32_t kAddressBits = 0x3ffff;  // The higher bits number the CTA in its cluster.
    return {(cute::cast_smem_ptr_to_uint(this) & kAddressBits) / 16 + part * (Count * kBoxWidth8 / 16)};
  }
};

// This thread's share of a left operand. Word 2j + r holds four adjacent columns of fragment_row(r), from
// 16j + 4 * (lane % 4). A Fragment has its columns in pairs, so packing one permutes each 16 columns.
template <int Columns>
struct PackedFragment8 {
  static_assert(Columns % 32 == 0);
  uint32_t words[Columns / 8];
};

template <int Columns>
__device__ __forceinline__ void fence_operand(PackedFragment8<Columns>& fragment) {
#pragma unroll
  for (uint32_t& word : fragment.words) cute::warpgroup_fence_operand(word);
}

namespace detail {

template <int N>
struct Atoms8;

#define JFA_WIDTH(N)                                                             \
  template <>                                                                    \
  struct Atoms8<N> {                                                             \
    using FromShared = cute::SM90::GMMA::MMA_64x##N##x32_F32E4M3E4M3_SS_TN<>;    \
    using FromRegisters = cute::SM90::GMMA::MMA_64x##N##x32_F32E4M3E4M3_RS_TN<>; \
  };
JFA_WIDTH(8)
JFA_WIDTH(16)
JFA_WIDTH(32)
JFA_WIDTH(64)
JFA_WIDTH(96)
JFA_WIDTH(128)
JFA_WIDTH(160)
JFA_WIDTH(192)
JFA_WIDTH(224)
JFA_WIDTH(256)
#undef JFA_WIDTH

}  // namespace detail

// Issues c = a b^T, or c += a b^T, for a of 64 rows and b of N rows. Products finish in the order of issue.
template <int N, int RowsA, int RowsB, int Depth>
__device__ __forceinline__ void issue_wgmma(Fragment<N>& c, SharedOperand8<RowsA, Depth> a,
                                            SharedOperand8<RowsB, Depth> b, bool accumulate = false) {
  using Atom = typename detail::Atoms8<N>::FromShared;
  fence_operand(c);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < Depth / 32; ++k) {
    detail::multiply<Atom>(c, std::make_index_sequence<N / 2>{}, accumulate || k > 0, a.descriptor(k),
                           b.descriptor(k));
  }
  cute::warpgroup_commit_batch();
}

// Likewise with a in registers, which must not change until the product has finished.
template <int N, int RowsB, int Depth>
__device__ __forceinline__ void issue_wgmma(Fragment<N>& c, PackedFragment8<Depth>& a,
                                            SharedOperand8<RowsB, Depth> b, bool accumulate = false) {
  using Atom = typename detail::Atoms8<N>::FromRegisters;
  fence_operand(a);
  fence_operand(c);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < Depth / 32; ++k) {
    const uint32_t* words = a.words + 4 * k;
    detail::multiply<Atom>(c, std::make_index_sequence<N / 2>{}, accumulate || k > 0, words[0], words[1],
                           words[2], words[3], b.descriptor(k));
  }
  cute::warpgroup_commit_batch();
}

}  // namespace jfa::sm90
