// TMA descriptors for tensors of 16 or 8 bits.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace jfa::sm90 {

// One swizzled row of shared memory is 128 bytes, so a box is this many 16-bit elements wide.
constexpr int kBoxWidth = 64;

struct TensorAxis {
  int64_t size;
  int64_t stride;  // In elements: 1 for the first axis, a multiple of 16 bytes for the others.
  int box;         // How much of the axis one copy moves; at most 256.
};

// Axes go from fastest to slowest. Loads read zeros outside the tensor, at negative coordinates too.
template <int ElementBytes = 2, size_t Rank>
  requires(ElementBytes == 1 || ElementBytes == 2)
cudaError_t make_tensor_map(CUtensorMap& map, const void* data, const TensorAxis (&axes)[Rank],
                            CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B,
                            CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B) {
  // Looked up at run time, so that the library loads on a machine with no driver.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, nullptr);
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;

  cuuint64_t sizes[Rank], byte_strides[Rank];
  cuuint32_t box[Rank], steps[Rank];
  for (size_t i = 0; i < Rank; ++i) {
    sizes[i] = axes[i].size;
    byte_strides[i] = axes[i].stride * ElementBytes;
    box[i] = axes[i].box;
    steps[i] = 1;
  }
  const auto type = ElementBytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const CUresult result =
      encode(&map, type, Rank, const_cast<void*>(data), sizes, byte_strides + 1, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace jfa::sm90
