// What both families do to a warp's 16 rows of a tile, beside the products: the scale, the cap, the mask, the
// sinks and the results.
#pragma once

#include "arch/row_writer.cuh"
#include "attention/score/mask.cuh"
#include "attention/score/soft_cap.cuh"
#include "paged/workspace.h"

namespace jfa::paged {

using attention::PerRow;
using attention::RowStatistics;
using Softmax = attention::OnlineSoftmax<false>;

// From products to logits. Most calls need only the softmax's own scale, which must be positive and not
// extreme. Any other scale, or a cap, takes a pass over the products first.
struct Scaling {
  float of_softmax, of_products;  // `of_products` counts only with `needs_pass`.
  float of_values;
  bool needs_pass;

  Scaling() = default;

  __device__ Scaling(const Params& p, int kv_head) {
    const float scale = p.scale * (p.key_scales ? p.key_scales[kv_head] : 1), cap = fminf(p.soft_cap, 1e30f);
    needs_pass = cap != 0 || !(1e-10f <= scale && scale <= 1e3f);
    of_softmax = cap != 0 ? cap : needs_pass ? 1 : scale;
    of_products = scale / of_softmax;
    of_values = p.value_scales ? p.value_scales[kv_head] : 1;
  }

  template <int Columns>
  __device__ __forceinline__ void apply(Fragment<Columns>& products, bool has_cap) const {
    const float factor = of_products;
    products.for_each([&](float& x, int, int) { x *= factor; });
    if (!has_cap) return;
    if (attention::are_all_small(attention::largest_magnitudes(products), 1)) {
      products.for_each([](float& x, int, int) { x = attention::small_tanh_in(1, x); });
    } else {
      products.for_each([](float& x, int, int) { x = attention::any_tanh(x).value; });
    }
  }
};

struct ScaledTile : Tile {
  Scaling scaling;

  ScaledTile() = default;
  __device__ ScaledTile(const Work& work, int index)
      : Tile(work.tile(index)), scaling(work.params, kv_head) {}
};

// An infinite sink counts as the largest float until here.
__device__ inline float log_sum_exp(RowStatistics row) {
  return row.sum == 0 ? -INFINITY : row.max == FLT_MAX ? INFINITY : row.max + __logf(row.sum);
}

// `first` is the first of the rows in the tile. Hopper packs a power of two of heads, and so need not divide.
template <class Element, bool PacksPowerOfTwo>
struct TileRows {
  const Work& work;
  const ScaledTile& tile;
  int first;

  __device__ bool exists(int row) const { return first + row < tile.rows; }
  __device__ int query(int row) const {
    const unsigned index = tile.first_row + first + row, packed = work.schedule.packed;
    return PacksPowerOfTwo ? index >> 31 - __clz(packed) : index / packed;
  }
  __device__ int head(int row) const {
    return tile.first_head + tile.first_row + first + row - query(row) * work.schedule.packed;
  }
  // An index into [tokens, H, G].
  __device__ int index(int row) const {
    return (tile.of.first_row + query(row)) * work.params.heads() + head(row);
  }
  __device__ int partial_index(int row) const { return tile.slot * work.schedule.tile_rows + first + row; }

  // The keys that need no mask. Rows that do not exist see nothing, so that they sway no vote of the warp.
  __device__ Range unmasked() const { return tile.seen_by_all(query(0), query(kWarpRows - 1)); }

  template <int Columns>
  __device__ __forceinline__ attention::Visibility<Columns> visibility(int first_key) const {
    const int row = fresh_lane_index() / 4, queries[2] = {query(row), query(row + 8)};
    return {{tile.seen_by_all(queries[0], queries[0]), tile.seen_by_all(queries[1], queries[1])}, first_key};
  }

  __device__ __forceinline__ void start(Softmax& softmax) const {
    const float* sinks = tile.split == 0 ? work.params.sinks : nullptr;
    softmax = Softmax(tile.scaling.of_softmax);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      softmax.reset(r, sinks ? fminf(__ldg(sinks + head(fragment_row(r))), FLT_MAX) : -INFINITY);
  }

  // Writes what is wanted of each row's max and sum, and finds the factors that normalise the output.
  __device__ __forceinline__ void store_statistics(const Softmax& softmax, float (&factors)[2]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowStatistics statistics = softmax.finish(r);
      const int row = fresh_lane_index() / 4 + 8 * r;
      factors[r] = statistics.sum == 0 ? 0 : __fdividef(tile.scaling.of_values, statistics.sum);
      if (lane_index() % 4 != 0 || !exists(row)) continue;
      if (tile.splits > 1) {
        work.workspace.partial_max[partial_index(row)] = statistics.max;
        work.workspace.partial_sum[partial_index(row)] = statistics.sum;
      } else if (work.params.lse) {
        work.params.lse[index(row)] = log_sum_exp(statistics);
      }
    }
  }

  template <class Writer, int Dim>
  __device__ __forceinline__ void store_out(Writer& writer, const Fragment<Dim>& out,
                                            const float (&factors)[2]) const {
    const int width = work.params.value_dim;
    if (warp_uniform(tile.splits) == 1) {
      return writer.template write<Element>(out, factors, width, [&](int row) {
        return RowAddress<Element>{static_cast<Element*>(work.params.out) + int64_t{index(row)} * width,
                                   exists(row)};
      });
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = fresh_lane_index() / 4 + 8 * r, columns = exists(row) ? width : 0;
      float* to = work.workspace.partial_out + partial_index(row) * width + fragment_column(0);
#pragma unroll
      for (int c = 0; c < Dim / 4; c += 2) {
        if (4 * c < columns)
          store_vector(to + 4 * c, float2{factors[r] * out(r, c), factors[r] * out(r, c + 1)});
      }
    }
  }
};

}  // namespace jfa::paged
