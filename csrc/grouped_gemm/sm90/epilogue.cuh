// From a tile's sums to the storer, 16 rows at a time: scale, add c and the bias, activate, round, stage.
// It runs while the other warpgroup has the tensor cores, so its time is hidden unless the sum is short.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "grouped_gemm/epilogue.cuh"
#include "grouped_gemm/sm90/config.cuh"

namespace jfa::grouped::sm90 {

using Chunk = Sums<kChunkRows>;

template <class C>
class Epilogue {
  using Element = typename C::Element;
  using Window = ChunkWindow<Panels>;

 public:
  __device__ Epilogue(const Params& params, Shared<C>& shared, int consumer)
      : params_(params), staging_(shared.staging[consumer]), ring_(shared.staging_rings[consumer]) {}

  // Starts to load what write() needs of the tile's group, so that it arrives during the products.
  __device__ __forceinline__ void prepare(const Tile& tile) {
    alpha_ = params_.alpha && tile.terms > 0 ? params_.alpha[tile.group] : 1;
    beta_ = C::kGeneral && !C::kOuter && params_.beta ? params_.beta[tile.group] : 0;
    const Panels panels(params_, tile);
    const int width = preactivation_width(params_);
#pragma unroll
    for (int i = 0; i < kPanels * 2; ++i) {
      const int64_t at =
          int64_t{tile.group} * width + smaller(panels.column(i / 2) + own_column(i % 2), width - 1);
      bias_bits_[i / 2][i % 2] = C::kOuter || !params_.bias.data ? 0
                                 : params_.bias.is_float32
                                     ? static_cast<const uint32_t*>(params_.bias.data)[at]
                                     : static_cast<const uint16_t*>(params_.bias.data)[at];
    }
  }

  template <int Rows>
  __device__ __forceinline__ void write(Sums<Rows>& sums, const Tile& tile) {
    // The slowest activation has a loop of its own, which saves it the branches to the others.
    if (!C::kOuter && !C::kGeneral && params_.activation == Activation::kGelu) {
      write_chunks(sums, tile, Activation::kGelu);
    } else {
      write_chunks(sums, tile, params_.activation);
    }
  }

 private:
  template <int Rows>
  __device__ __forceinline__ void write_chunks(Sums<Rows>& sums, const Tile& tile, Activation activation) {
    const Panels panels(params_, tile);
    const int width = preactivation_width(params_);
    const int room[kPanels] = {panels.room(params_, 0), panels.room(params_, 1)};
    float bias[kPanels][2];
#pragma unroll
    for (int i = 0; i < kPanels * 2; ++i) {
      const uint32_t bits = bias_bits_[i / 2][i % 2];
      bias[i / 2][i % 2] = params_.bias.is_float32 ? __uint_as_float(bits) : float(Element::bitcast(bits));
    }

    const int64_t first_row = (C::kOuter ? int64_t{tile.group} * params_.k : 0) + tile.first_row;
#pragma unroll 1
    for (int done = 0; done < tile.rows; done += kChunkRows) {
      Window window{first_row + done, tile.rows - done, width, panels, {room[0], room[1]}};
      slot_is_free_ = ring_.is_free(staged_);
      Chunk chunk;
      // Registers take only constant indices. The assembly keeps this a branch, not a dozen selects per
      // value.
      as_constant<0, Rows / kChunkRows - 1>(done / kChunkRows, [&](auto index) {
        for_each_value(chunk, [&](float& value, int panel, int r, int c) {
          const float sum = sums[panel](r, index * (kChunkRows / 4) + c);
          asm volatile("fma.rn.f32 %0, %1, %2, %3;"
                       : "=f"(value)
                       : "f"(alpha_), "f"(sum), "f"(bias[panel][r]));
        });
      });
      finish_chunk<C>(
          chunk, params_, activation, beta_, window,
          [](int r, int c) { return Place{fragment_column(c), own_column(r)}; },
          [&](void* matrix, const Window& where) { store(chunk, matrix, where); });
    }
  }

  __device__ static int own_warp() { return threadIdx.x / kWarpThreads % kWarpgroupWarps; }
  __device__ static int own_column(int r) { return own_warp() * kWarpRows + fragment_row(r); }

  __device__ __forceinline__ void store(Chunk& chunk, void* matrix, const Window& window) {
    if (C::kGeneral && params_.out.is_float32) {
      // Eight lanes hold eight adjacent columns, which already fill a 32-byte sector.
      for_each_value(chunk, [&](float& value, int panel, int r, int c) {
        const int row = fragment_column(c), column = own_column(r);
        if (window.holds(panel, row, column))
          static_cast<float*>(matrix)[window.index(panel, row, column)] = value;
      });
      return;
    }

    // STSM transposes the chunk back.
    StagedChunk& staged = staging_[ring_.stage(staged_)];
    if (!slot_is_free_) ring_.acquire(staged_);
    slot_is_free_ = false;
    const int lane = lane_index();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      PackedFragment<Element, kChunkRows> packed;
      packed.assign(chunk[panel]);
      uint4& run = staged.run(panel, lane % 8 + lane / 16 * 8, own_warp() * 2 + lane / 8 % 2);
      cute::SM90_U16x8_STSM_T::copy(packed.words[0], packed.words[1], packed.words[2], packed.words[3],
                                    reinterpret_cast<cute::uint128_t&>(run));
    }
    ring_.commit_by_warp(staged_++);
  }

  const Params& params_;
  StagedChunk (&staging_)[kStagedChunks];
  Pipeline<kStagedChunks>& ring_;
  uint32_t staged_ = 0;
  bool slot_is_free_ = false;
  float alpha_, beta_;
  uint32_t bias_bits_[kPanels][2];  // Converting them would wait for the loads.
};

}  // namespace jfa::grouped::sm90
