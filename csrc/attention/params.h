// The arguments of the attention kernels. B is the batch, H the KV heads, G the query heads per KV head, T
// the queries and S the keys. Shapes are in memory order; an absent option is a null pointer.
#pragma once

#include <cstdint>

#include "runtime/dtype.h"
#include "runtime/host_device.h"

namespace jfa::attention {

// Which options a kernel is compiled with. Every kernel has the plain ones.
enum class Features {
  kPlain,    // Lengths (varlen), windows, offsets, segments and sinks.
  kDropout,  // Always dropout.
  kMask,     // Always a mask.
  kCap,      // Always a soft cap.
  kTerms,    // A traced scale, a bias by key, ALiBi and a relative bias, each behind a branch.
  kGeneral,  // Every option, each behind a branch. Its temporaries take registers, so its blocks are smaller.
};

JFA_HOST_DEVICE constexpr bool includes(Features features, Features part) {
  return features == part || features == Features::kGeneral || part == Features::kPlain;
}

// The caps and scales that a cap kernel takes. It folds them into its exponents and its polynomial, which
// extreme ones would drive out of float32's range.
constexpr float kLargestFastCap = 256;
constexpr bool is_fast_cap(float cap, float scale) {
  return 1 <= cap && cap <= kLargestFastCap && 1e-3f <= scale && scale <= 1e3f;
}

constexpr int kMaxBatchAxes = 6;

// One value per (query, key) pair, [batch axes..., H, G, T, S], with stride 0 along each broadcast axis.
struct Pairwise {
  void* data;
  int64_t batch_strides[kMaxBatchAxes];
  int64_t kv_head_stride, query_head_stride, query_stride, key_stride;
};

// A mask as blocks of 64 x 64 pairs. Each block names a bitmap, which blocks may share.
struct BlockMask {
  static constexpr int kSize = 64;
  static constexpr int kEmpty = 0, kFull = 1;  // The first two bitmaps.

  Pairwise blocks;  // int32[batch axes..., H, G, T / 64, S / 64], rounded up.
  // A word for each row of a block, with a bit for each column. Rows are queries in the forward pass, and
  // keys in the backward pass.
  const uint64_t* bitmaps;
  int bitmap_count, bitmap_stride;
};

// What the forward and the backward pass share.
struct Problem {
  int batch, kv_heads, heads_per_kv, queries, keys;
  int key_dim, value_dim;  // Multiples of 8.
  DType dtype;
  const void* query;  // [B, T, H, G, key_dim]
  const void* key;    // [B, S, H, key_dim]
  const void* value;  // [B, S, H, value_dim]
  float scale;        // Positive.

  // Which keys a query sees. These arrays have an axis H only so that XLA can shard them: heads are all
  // alike.
  int window_left, window_right;  // -1 for an open side.
  const int32_t* bounds;          // Query length, key length, query offset.
  const int32_t* window;          // Left and right, of any sign. It narrows the window above.
  const int32_t* query_segments;
  const int32_t* key_segments;

  // The plain kernels read none of these.
  const float* scales;  // Replaces `scale`; any sign.
  float soft_cap;       // 0 for none.
  const float* alibi_slopes;
  const float* relative_bias;  // For the distances from -radius to radius. Longer ones count as those two.
  int radius;
  float dropout_rate;  // A pair is dropped if its two seeds' product is in this part of 2^32.
  const uint32_t* dropout_rows;
  const uint32_t* dropout_columns;
  Pairwise bias;
  DType bias_type;
  BlockMask mask;
  Pairwise dense_mask;     // The launch function packs it into `mask`.
  int64_t dense_matrices;  // How many [T, S] matrices it holds.
  int batch_axes, batch_shape[kMaxBatchAxes];

  JFA_HOST_DEVICE int heads() const { return kv_heads * heads_per_kv; }

  JFA_HOST_DEVICE bool has_mask() const { return mask.blocks.data || dense_mask.data; }

  // Whether some tiles take longer than others.
  bool has_uneven_tiles() const {
    return window_left >= 0 || window_right >= 0 || window || bounds || query_segments || has_mask();
  }
};

// The optional arrays, as visit(operand's name, field, the features that read it, its shape after B). The
// handler reads and checks them from this list, and the planner chooses a kernel that has their features.
void for_each_array_option(auto& p, auto visit) {
  using enum Features;
  const int64_t h = p.kv_heads, g = p.heads_per_kv, t = p.queries, s = p.keys;
  visit("bounds", p.bounds, kPlain, h, 3);
  visit("window", p.window, kPlain, h, 2);
  visit("query_segments", p.query_segments, kPlain, h, t);
  visit("key_segments", p.key_segments, kPlain, h, s);
  visit("dropout_rows", p.dropout_rows, kDropout, h, g, t);
  visit("dropout_columns", p.dropout_columns, kDropout, h, s);
  visit("scales", p.scales, kTerms, h);
  visit("alibi_slopes", p.alibi_slopes, kTerms, h, g);
  visit("relative_bias", p.relative_bias, kTerms, h, g, 2 * p.radius + 1);
}

struct ForwardParams {
  Problem problem;
  const float* sinks;        // [B, H, G]; below +inf.
  void* out;                 // [B, T, H, G, value_dim]
  float *row_max, *row_sum;  // [B, H, G, T]: see RowStatistics.
  void* workspace;
};

struct BackwardParams {
  Problem problem;
  const void *out, *d_out;
  const float *row_max, *row_sum, *d_lse;
  void *d_query, *d_key, *d_value;  // d_query is scaled by `scale` even where `scales` replaces it.
  Pairwise d_bias;                  // float32.
  // [B, H, G, copies, 2 radius + 1], to be summed over the copies. Each 16 keys add to the next copy.
  float* d_relative_bias;
  int d_relative_bias_copies;
  bool reproducible;
  int64_t d_bias_size;
  void* workspace;
};

}  // namespace jfa::attention
