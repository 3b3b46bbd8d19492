// The roles that fill the decoding kernel's shared memory.
#pragma once

#include <cuda_fp16.h>

#include <cute/arch/copy_sm80.hpp>

#include "attention/decode/results.cuh"
#include "attention/decode/sm90/config.cuh"

namespace jfa::attention::sm90 {

// By one warp. A lane copies one box of one page, and looks that page up a block ahead.
template <class Config, class Stages, class Pipeline>
__device__ void load_blocks(const DecodeArguments& args, PieceQueue& pieces, Stages& stages,
                            Pipeline& pipeline) {
  const Shares& shares = args.shares;
  const int index = lane_index() / Config::kLoadedBoxes, box = lane_index() % Config::kLoadedBoxes;
  uint32_t item = 0;
  pieces.for_each([&](const Piece& piece, uint32_t) {
    const int blocks = piece.blocks, kv_head = piece.tile.kv_head;
    // Keys that no other tile reads should not push the partial results out of L2. Small pages lose
    // more by that hint than they gain.
    const bool is_alone = piece.band.rows.end * args.params.problem.heads_per_kv <= shares.tile_rows;
    const auto hint = is_alone && shares.copy_keys >= 64 ? cute::TMA::CacheHintSm90::EVICT_FIRST
                                                         : cute::TMA::CacheHintSm90::EVICT_NORMAL;
    BlockCopy next(args.params, shares, piece, 0, index);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      const BlockCopy copy = next;
      next = BlockCopy(args.params, shares, piece, block + 1, index);
      const uint32_t bytes = copy.bytes_per_box(shares);
#pragma unroll
      for (int is_value = 0; is_value < 2; ++is_value, ++item) {
        if (lane_index() == 0) pipeline.acquire_for_copy(item, bytes);
        __syncwarp();
        copy.issue(stages[pipeline.stage(item)].boxes[box], is_value ? args.value : args.key,
                   box * kBoxBytes / Config::kCacheBytes, kv_head, shares, pipeline.full_barrier(item), hint);
      }
    }
  });
}

// By one warp, for one stage. TMA cannot do it: a tile may begin and end in the middle of a query's heads.
// Rows and columns that do not exist become zeros.
template <class Config>
__device__ void load_queries(const DecodeArguments& args, typename Config::Shared& shared, int stage) {
  using Element = typename Config::Element;
  const Problem& p = args.params.problem;
  shared.pieces.for_each([&](const Piece& piece, uint32_t number) {
    const int consumer = stage % args.consumers;
    const typename Config::QueryPlace place(args, consumer, number);
    if (place.stage != stage) return;
    shared.query_pipelines[stage].acquire(place.item);
#pragma unroll 1
    for (int own_row = lane_index(); own_row < kWgmmaRows; own_row += kWarpThreads) {
      const int row = consumer * kWgmmaRows + own_row, width = row < piece.tile.rows ? p.key_dim : 0;
      const Element* from = static_cast<const Element*>(p.query) +
                            DecodedRow(p, piece.tile, smaller(row, piece.tile.rows - 1)).index * p.key_dim;
#pragma unroll 4
      for (int column = 0; column < Config::kDim; column += 8) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
            *reinterpret_cast<const uint4*>(from + (column < width ? column : 0)),
            *reinterpret_cast<uint4*>(shared.queries[stage].vector(own_row, column)), column < width);
      }
    }
    cute::cp_async_fence();
    cute::cp_async_wait<0>();
    cutlass::arch::fence_view_async_shared();
    shared.query_pipelines[stage].commit_by_warp(place.item);
  });
}

// Two values of float8_e4m3fn as Elements: exact, and NaN stays NaN, which e4m3::widen_pair does not promise.
template <class Element>
__device__ __forceinline__ uint32_t widen_pair(uint32_t word, int half) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(word >> 16 * half)));
  if constexpr (std::is_same_v<Element, cutlass::half_t>) return pair;
  // With three bits of mantissa, a float32's upper half needs no rounding.
  const float2 values = __half22float2(reinterpret_cast<const __half2&>(pair));
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}

// By a warpgroup: turns each block of 8 bits into the one that the consumer reads, with zeros for the rows
// outside the piece's keys. Neighbouring threads take neighbouring rows, which the swizzle puts in different
// banks.
template <class Config>
__device__ void widen_blocks(typename Config::Shared& shared) {
  constexpr int kVectors = Config::kDim / 16 * Config::kKeys / kWarpgroupThreads;  // Of a thread.
  const unsigned thread = threadIdx.x % kWarpgroupThreads;
  const unsigned row = thread % Config::kKeys, first_vector = thread / Config::kKeys * kVectors;
  auto widen = [](uint32_t first, uint32_t second) {
    constexpr auto pair = widen_pair<typename Config::Element>;
    return uint4{pair(first, 0), pair(first, 1), pair(second, 0), pair(second, 1)};
  };
  uint32_t item = 0;
  shared.pieces.for_each([&](const Piece& piece, uint32_t) {
    const Range keys = piece.keys;
    const int items = 2 * piece.blocks, first_key = piece.first_key + row;
#pragma unroll 1
    for (int i = 0; i < items; ++i, ++item) {
      const bool exists = keys.contains(first_key + i / 2 * Config::kKeys);
      const auto& from = shared.narrow_blocks[shared.narrow_pipeline.stage(item)];
      uint4 vectors[kVectors];
      shared.narrow_pipeline.wait(item);
#pragma unroll
      for (unsigned j = 0; j < kVectors; ++j) {
        const unsigned vector = first_vector + j;
        vectors[j] = exists ? from.boxes[vector / 8][row * 8 + (vector % 8 ^ row % 8)] : uint4{};
      }
      auto& to = shared.blocks[shared.pipeline.stage(item)];
      shared.pipeline.acquire(item);
#pragma unroll
      for (unsigned j = 0; j < kVectors; ++j) {
        const unsigned column = 16 * (first_vector + j);
        *reinterpret_cast<uint4*>(to.vector(row, column)) = widen(vectors[j].x, vectors[j].y);
        *reinterpret_cast<uint4*>(to.vector(row, column + 8)) = widen(vectors[j].z, vectors[j].w);
      }
      cutlass::arch::fence_view_async_shared();
      shared.pipeline.commit_by_warp(item);
      shared.narrow_pipeline.release(item);
    }
  });
}

}  // namespace jfa::attention::sm90
