// The arguments of the attention kernels. B is the batch, H the key heads, G the query heads per key head, T
// the queries and S the keys. Shapes are in memory order; an absent option is a null pointer.
#pragma once

#include <cstdint>

#include "runtime/host_device.h"

namespace jfa::attention {

constexpr int kMaxBatchAxes = 6;

// One value per (query, key) pair, [batch axes..., H, G, T, S], with stride 0 along each broadcast axis.
struct Pairwise {
  void* data;
  int64_t batch_strides[kMaxBatchAxes];
  int64_t kv_head_stride, query_head_stride, query_stride, key_stride;
};

enum class BiasType { kFloat32, kBfloat16, kFloat16 };

// What the forward and the backward pass share.
struct Problem {
  int batch, kv_heads, heads_per_kv, queries, keys;
  int key_dim, value_dim;  // Multiples of 8.
  const void* query;       // [B, T, H, G, key_dim]
  const void* key;         // [B, S, H, key_dim]
  const void* value;       // [B, S, H, value_dim]
  float scale;             // Positive.

  // Which keys a query sees. These arrays have an axis H only so that XLA can shard them: heads are all
  // alike.
  int window_left, window_right;  // -1 for an open side.
  const int32_t* bounds;          // [B, H, 3]: query length, key length, query offset.
  const int32_t* query_segments;  // [B, H, T]
  const int32_t* key_segments;    // [B, H, S]

  // The plain kernels read none of these.
  const float* scales;              // [B, H]: replaces `scale`; any sign.
  float soft_cap;                   // 0 for none.
  const float* alibi_slopes;        // [B, H, G]
  float dropout_rate;               // A pair is dropped if its two words' product is in this part of 2^32.
  const uint32_t* dropout_rows;     // [B, H, G, T]
  const uint32_t* dropout_columns;  // [B, H, S]
  Pairwise bias, mask;
  BiasType bias_type;
  int batch_axes, batch_shape[kMaxBatchAxes];

  JFA_HOST_DEVICE int heads() const { return kv_heads * heads_per_kv; }

  bool needs_general_kernel() const {
    return scales || soft_cap != 0 || alibi_slopes || bias.data || mask.data;
  }

  // How many keys a typical query sees, as far as the host can tell: with the last query at the last key.
  int typical_keys() const {
    const int64_t middle = keys - smaller(queries, keys) / 2;
    const int64_t end = window_right < 0 ? keys : smaller<int64_t>(middle + window_right, keys);
    return end - (window_left < 0 ? 0 : larger<int64_t>(middle - window_left, 0));
  }

  // Whether some tiles take longer than others.
  bool has_uneven_tiles() const { return window_left >= 0 || window_right >= 0 || bounds || query_segments; }
};

struct ForwardParams {
  Problem problem;
  const float* sinks;        // [B, H, G]; below +inf.
  void* out;                 // [B, T, H, G, value_dim]
  float *row_max, *row_sum;  // [B, H, G, T]: see RowStatistics.
  int32_t* workspace;
};

struct BackwardParams {
  Problem problem;
  const void *out, *d_out;
  const float *row_max, *row_sum, *d_lse;
  void *d_query, *d_key, *d_value;  // d_query is scaled by `scale` even where `scales` replaces it.
  Pairwise d_bias;                  // float32, zero on entry.
  bool reproducible;
  int32_t* workspace;
};

}  // namespace jfa::attention
