// Products in TF32, by a warpgroup or by a warp. sm80/tf32.cuh says why nothing narrower will do.
#pragma once

#include "kda/sm90/chunk.cuh"

namespace jfa::kda::sm90 {

// Rows of 32 floats in shared memory, swizzled as TMA writes and WGMMA reads them.
template <int Rows>
struct alignas(1024) Tile {
  static constexpr int kColumns = 32;
  float values[Rows][kColumns];

  __device__ float& at(unsigned row, unsigned column) { return values[row][column ^ row % 8 * 4]; }

  // WGMMA wants depths t and t + 4 of every 8 from thread t of a quad, which has columns 2t and 2t + 1 of a
  // result. So a right operand lists the even depths of every 8 before the odd ones.
  __device__ float& at_depth(unsigned row, unsigned depth) {
    return at(row, depth / 8 * 8 + depth % 2 * 4 + depth % 8 / 2);
  }

  // Stores f(0) to f(7) at the 8 depths from `first` on.
  template <class F>
  __device__ __forceinline__ void fill_depths(unsigned row, unsigned first, F f) {
    store_whole(&at(row, first), float4{f(0), f(2), f(4), f(6)});
    store_whole(&at(row, first + 4), float4{f(1), f(3), f(5), f(7)});
  }

  __device__ uint64_t descriptor() const {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.layout_type_ = uint8_t(cute::GMMA::LayoutType::B128);
    descriptor.bitfield.stride_byte_offset_ = 8 * sizeof(values[0]) / 16;
    descriptor.reg32_[0] = cute::cast_smem_ptr_to_uint(values) / 16;
    return descriptor;
  }
};

// 32 columns of a fragment, rounded, as WGMMA's left operand.
struct LeftOperand {
  uint32_t words[16];

  template <int Columns>
  __device__ __forceinline__ explicit LeftOperand(const Fragment<Columns>& from, int first_column = 0) {
#pragma unroll
    for (int i = 0; i < 16; ++i) words[i] = __float_as_uint(for_tf32(from(i % 2, first_column / 4 + i / 2)));
  }
};

// Issues c = a b^T, or c += a b^T. Products finish in the order of issue.
template <int N>
__device__ __forceinline__ void issue_tf32(Fragment<N>& c, LeftOperand& a, const Tile<N>& b,
                                           bool accumulate) {
  using namespace cute::SM90::GMMA;
  using Atom = std::conditional_t<
      N == 32, MMA_64x32x8_F32TF32TF32_RS_TN<>,
      std::conditional_t<N == 64, MMA_64x64x8_F32TF32TF32_RS_TN<>, MMA_64x128x8_F32TF32TF32_RS_TN<>>>;
#pragma unroll
  for (uint32_t& word : a.words) cute::warpgroup_fence_operand(word);
  fence_operand(c);
  const DescriptorIterator first{cute::GmmaDescriptor{b.descriptor()}};
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const uint32_t* words = a.words + 4 * k;
    jfa::sm90::detail::multiply<Atom>(c, std::make_index_sequence<N / 2>{}, accumulate || k > 0, words[0],
                                      words[1], words[2], words[3], uint64_t{first[2 * k]});
  }
  cute::warpgroup_commit_batch();
}

// A warp's sums += left right, over 8 depths. Each float2 has this thread's two depths: of its upper row, of
// its lower row, and of the right operand.
__device__ __forceinline__ void add_piece(float* sums, float2 upper, float2 lower, float2 right) {
  const auto bits = [](float x) { return __float_as_uint(x); };
  cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(sums[0], sums[1], sums[2], sums[3], bits(upper.x), bits(lower.x),
                                           bits(upper.y), bits(lower.y), bits(right.x), bits(right.y),
                                           sums[0], sums[1], sums[2], sums[3]);
}

}  // namespace jfa::kda::sm90
