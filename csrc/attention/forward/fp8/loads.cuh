// How 8-bit queries, keys and turned values reach shared memory.
#pragma once

#include "attention/forward/fp8/turned_values.cuh"
#include "attention/sm90/frame.cuh"

namespace jfa::attention::fp8 {

using namespace jfa::attention::sm90;

// For an array [batch, length, heads, dim].
inline cudaError_t make_bytes_map(CUtensorMap& map, const void* data, int64_t batch, int64_t length,
                                  int64_t heads, int64_t dim, int box_rows) {
  return make_tensor_map<1>(map, data,
                            {{dim, 1, kBoxWidth8},
                             {heads, dim, 1},
                             {length, heads * dim, box_rows},
                             {batch, length * heads * dim, 1}});
}

// Rows and columns past the tensor's own arrive as zeros.
template <int Stages, class Matrix>
__device__ void load_bytes(Pipeline<Stages>& pipeline, Matrix* stages, uint32_t item, const CUtensorMap& from,
                           RowsAt at) {
  uint64_t* barrier = pipeline.acquire_for_copy(item, sizeof(Matrix));
#pragma unroll
  for (int box = 0; box < Matrix::kBoxes; ++box) {
    cute::SM90_TMA_LOAD_4D::copy(&from, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 stages[pipeline.stage(item)].boxes[box], box * kBoxWidth8, at.head,
                                 at.first_row, at.batch);
  }
}

template <int Dim>
__device__ void prefetch_bytes(const CUtensorMap& from, RowsAt at) {
#pragma unroll
  for (int column = 0; column < Dim; column += kBoxWidth8)
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&from, column, at.head, at.first_row, at.batch);
}

// A block of turned values is contiguous.
template <int Stages, class Values>
__device__ void load_block(Pipeline<Stages>& pipeline, Values* stages, uint32_t item,
                           const Workspace& workspace, uint32_t block) {
  cute::SM90_BULK_COPY_G2S::copy(reinterpret_cast<const Values*>(workspace.turned_values) + block,
                                 pipeline.acquire_for_copy(item, sizeof(Values)),
                                 &stages[pipeline.stage(item)], sizeof(Values));
}

// Flips the signs of a warp's 16 rows, which only its own share of a WGMMA reads.
template <int Dim>
__device__ void negate_rows(SharedMatrix8<kWgmmaRows, Dim>& matrix, int warp) {
  const unsigned lane = fresh_lane_index();
#pragma unroll 1
  for (int i = 0; i < kWarpRows * matrix.kBoxes; ++i) {
    uint8_t* row = matrix.boxes[i / kWarpRows] + (warp * kWarpRows + i % kWarpRows) * kBoxWidth8;
    reinterpret_cast<uint32_t*>(row)[lane] ^= 0x80808080;
  }
  cutlass::arch::fence_view_async_shared();
  __syncwarp();
}

}  // namespace jfa::attention::fp8
