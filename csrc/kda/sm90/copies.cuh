// The TMA copies of a chunk. Tokens beyond the row's end arrive as zeros, and are not stored.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kda/sm90/chunk.cuh"

namespace jfa::kda::sm90 {

// Each map's box is a chunk's tokens, and as many columns of one head as the kernel takes at once.
struct MappedParams : Params {
  CUtensorMap q_map, k_map, g_map;  // With one decay a head, g has none.
};

// For an array [B, T, heads, width], with the widths counted in 16 bits.
inline cudaError_t make_chunk_map(CUtensorMap& map, const void* array, const Params& p, int heads, int width,
                                  int box_width) {
  const int64_t token = int64_t{heads} * width;
  return make_tensor_map(map, array,
                         {{kBoxWidth, 1, kBoxWidth},
                          {p.length, token, kChunk},
                          {token / kBoxWidth, kBoxWidth, box_width / kBoxWidth},
                          {p.batch, token * p.length, 1}});
}

inline cudaError_t map_keys(MappedParams& p, int dim, int channels) {
  if (const cudaError_t status = make_chunk_map(p.q_map, p.q, p, p.key_heads, dim, channels)) return status;
  if (const cudaError_t status = make_chunk_map(p.k_map, p.k, p, p.key_heads, dim, channels)) return status;
  return p.one_decay ? cudaSuccess : make_chunk_map(p.g_map, p.g, p, p.heads, 2 * dim, 2 * channels);
}

// `box` counts the runs of 128 bytes in all heads of a token.
__device__ inline void start_loading(void* to, const CUtensorMap& map, int batch, int chunk, int box,
                                     uint64_t* barrier) {
  cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), to, 0,
                               chunk * kChunk, box, batch);
}

__device__ inline void start_storing(const void* from, const CUtensorMap& map, int batch, int chunk,
                                     int box) {
  cute::SM90_TMA_STORE_4D::copy(&map, from, 0, chunk * kChunk, box, batch);
  cute::tma_store_arrive();
}

}  // namespace jfa::kda::sm90
