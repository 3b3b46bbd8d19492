// Where one head's rows lie in an array [batch, length, heads, width].
#pragma once

#include "arch/sm80/shared_matrix.cuh"
#include "attention/schedule/tile.h"

namespace jfa::attention::sm80 {

using namespace jfa::sm80;

template <class Element>
struct alignas(16) HeadRows {
  const Element* first;
  int stride, width;

  // In an array shaped like the keys.
  __device__ static HeadRows of_keys(const void* array, int width, const Problem& problem, const Tile& tile) {
    return make(array, problem.keys, problem.kv_heads, width, tile.batch, tile.kv_head);
  }

  // In an array shaped like the queries: the first query head of the tile's KV head.
  __device__ static HeadRows of_queries(const void* array, int width, const Problem& problem,
                                        const Tile& tile) {
    return make(array, problem.queries, problem.heads(), width, tile.batch,
                tile.kv_head * problem.heads_per_kv);
  }

  __device__ HeadRows query_head(int index) const { return {first + index * width, stride, width}; }
  __device__ const Element* operator[](int row) const { return first + int64_t{row} * stride; }

 private:
  __device__ static HeadRows make(const void* array, int length, int heads, int width, int batch, int head) {
    const Element* start = static_cast<const Element*>(array);
    return {start + (int64_t{batch} * length * heads + head) * width, heads * width, width};
  }
};

// Starts to copy the rows from `first_row` on. Those below 0 or from `end` on become zeros.
template <int Threads, class Matrix, class Element>
__device__ __forceinline__ void start_copy(Matrix& to, HeadRows<Element> from, int first_row,
                                           unsigned end = 1u << 31) {
  jfa::sm80::start_copy<Threads>(to, from.width, [&](int row) {
    return RowAddress<const Element>{from[first_row + row], unsigned(first_row + row) < end};
  });
}
using jfa::sm80::start_copy;

}  // namespace jfa::attention::sm80
