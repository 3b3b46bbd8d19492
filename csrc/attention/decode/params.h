// The arguments of the decoding kernels. N is the sequences, H the KV heads, and G the query heads per KV
// head.
#pragma once

#include "attention/params.h"
#include "runtime/gpu.h"

namespace jfa::attention {

// A cache in pages, beside queries that lie end to end. A sequence's queries are its last tokens, and
// attention is causal.
struct Paging {
  const int32_t* table;         // [N, pages_per_sequence]. Null for a dense cache, which has none of this.
  const int32_t* lengths;       // [N]
  const int32_t* query_starts;  // [N + 1]. Null for one query each.
  const int32_t* window;        // [1], or null. It replaces window_left. If negative, no key is seen.
  int pages, pages_per_sequence;
  int page_size;  // A multiple of 16.
  int tokens;     // The rows that no sequence owns are padding. They get 0, and an lse of -inf.
};

// A float for each KV head of each sequence.
struct HeadScales {
  const float* data;  // Null for 1.
  int sequence_stride, head_stride;

  JFA_HOST_DEVICE float at(int sequence, int kv_head) const {
    return data ? data[int64_t{sequence} * sequence_stride + kv_head * head_stride] : 1;
  }
};

struct DecodeParams {
  // Of its options, only the lengths, the windows and the soft cap are read. With pages:
  //   query       [tokens, H, G, key_dim]
  //   key, value  [pages, page_size, H, dim]. Without `value`, the values are the keys' first channels.
  //   batch       N
  //   queries     The most that a sequence may have. One with more, or with none, is left to another kernel.
  //   keys        pages_per_sequence * page_size
  // and window_left is the only bound.
  Problem problem;
  Paging paging;
  DType cache_dtype;  // The queries' or float8_e4m3fn, whose dimensions are multiples of 16.
  HeadScales key_scales, value_scales;  // Of any sign.
  const float* sinks;                   // [N, H, G]
  int sink_stride;                      // From one sequence to the next.
  void* out;                            // Like the queries, with value_dim.
  float *row_max, *row_sum;             // [N, H, G, T], or null: see RowStatistics.
  float* lse;                           // [tokens, H, G], or null. -inf for a row that sees nothing.
  void* workspace;
  // The kernel before writes nothing that this one touches, so the two may run side by side.
  bool is_independent;
};

// The columns of the tables of decoding kernels.
struct DecodeRow {
  Family family;
  DType dtype;
  int cache_bits;
  int key_dim, value_dim;  // The largest that it serves.
  int tile_rows, block_keys;
  int stages = 0;               // Each holds a block of keys or of values, in 16 bits.
  int narrow_stages = 0;        // Likewise in 8 bits.
  bool values_in_keys = false;  // It serves the calls without `value`, and no others.
};

}  // namespace jfa::attention
