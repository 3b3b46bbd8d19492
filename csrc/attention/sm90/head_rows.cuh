// TMA copies of one head's rows from an array [batch, length, heads, dim].
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/schedule/tile.h"

namespace jfa::attention::sm90 {

using namespace jfa::sm90;

// A box of several heads lands as row = position * box_heads + head.
inline cudaError_t make_rows_map(CUtensorMap& map, const void* data, int64_t batch, int64_t length,
                                 int64_t heads, int64_t dim, int box_rows, int box_heads = 1) {
  return make_tensor_map(map, data,
                         {{dim, 1, kBoxWidth},
                          {heads, dim, box_heads},
                          {length, heads * dim, box_rows},
                          {batch, length * heads * dim, 1}});
}

struct RowsAt {
  int batch, head, first_row;
};

// A consumer's rows of a tile of queries.
__device__ inline RowsAt queries_of(const Problem& problem, const Tile& tile, int consumer) {
  return {tile.batch, tile.kv_head * problem.heads_per_kv + tile.query_heads.begin,
          tile.first_row + consumer * kWgmmaRows};
}

// Columns past the tensor's own arrive as zeros, so one kernel serves every head dimension up to its own.
template <class Matrix>
__device__ void copy_rows(Matrix& to, const CUtensorMap& from, RowsAt at, uint64_t* barrier) {
#pragma unroll
  for (int box = 0; box < Matrix::kBoxes; ++box) {
    cute::SM90_TMA_LOAD_4D::copy(&from, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 to.boxes[box], box * kBoxWidth, at.head, at.first_row, at.batch);
  }
}

template <int Stages, class Matrix>
__device__ void load_rows(Pipeline<Stages>& pipeline, Matrix (&stages)[Stages], uint32_t item,
                          const CUtensorMap& from, RowsAt at) {
  copy_rows(stages[pipeline.stage(item)], from, at, pipeline.acquire_for_copy(item, sizeof(Matrix)));
}

// Operands with one stage cannot be loaded ahead, but they can wait in L2.
template <int Dim>
__device__ void prefetch_rows(const CUtensorMap& from, RowsAt at) {
#pragma unroll
  for (int column = 0; column < Dim; column += kBoxWidth) {
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&from, column, at.head, at.first_row, at.batch);
  }
}

}  // namespace jfa::attention::sm90
