// The arguments of paged attention, and what its kernels agree that lengths, starts and tables mean. N is the
// sequences, H the KV heads and G the query heads per KV head. An absent option is a null pointer.
#pragma once

#include <cstdint>
#include <functional>

#include "runtime/dtype.h"
#include "runtime/host_device.h"

namespace jfa::paged {

constexpr int kPageMultiple = 16;  // The kernels take pages of any multiple of so many tokens.
constexpr int kMaxKeys = 1 << 29;  // Of a sequence, so that the sum of three positions fits in an int.

// A sequence's numbers, in range whatever the arrays hold.
struct Sequence {
  int first_row, queries;  // Its rows of `query` and `out`.
  int keys;
  int window;  // A query at position p sees the keys p - window to p. From -1 to kMaxKeys.

  // Negative, so that it sees no key, if there are more queries than keys.
  JFA_HOST_DEVICE int position(int query) const { return keys - queries + query; }

  // No query sees a key before this one. Such a slot may hold NaN, and its table entry anything.
  JFA_HOST_DEVICE int first_key() const { return clamped(position(0) - window, 0, keys); }
};

struct Params {
  int tokens, sequences, kv_heads, heads_per_kv;
  int key_dim, value_dim;  // Multiples of 16 bytes.
  int pages, page_size, table_width;
  DType dtype, page_dtype;

  const void* query;          // [tokens, H, G, key_dim]
  const void* key_pages;      // [pages, page_size, H, key_dim]
  const void* value_pages;    // [pages, page_size, H, value_dim]. Null where the keys start with the values.
  const int32_t* page_table;  // [N, table_width]
  const int32_t* lengths;     // [N]
  const int32_t* query_starts;  // [N + 1]. Null for one row each; then tokens >= N.

  float scale;                             // Positive.
  float soft_cap;                          // 0 for none.
  int window;                              // kMaxKeys for none.
  const int32_t* traced_window;            // [1]. Replaces `window`.
  const float *key_scales, *value_scales;  // [H], of any sign.
  const float* sinks;                      // [H, G]

  // A row that sees no key gets 0, and its sink or -inf. A row of no sequence gets 0 and -inf.
  void* out;   // [tokens, H, G, value_dim]
  float* lse;  // [tokens, H, G], or null.

  // A launch serves the sequences with at least so many queries, and leaves the others' rows alone.
  int fewest_queries;
  bool clears_padding;  // Whether it also writes the rows of no sequence.
  void* workspace;

  JFA_HOST_DEVICE int heads() const { return kv_heads * heads_per_kv; }
  JFA_HOST_DEVICE int capacity() const { return table_width * page_size; }  // At most kMaxKeys.

  JFA_HOST_DEVICE const void* values() const { return value_pages ? value_pages : key_pages; }
  JFA_HOST_DEVICE int value_page_dim() const { return value_pages ? value_dim : key_dim; }

  // For n up to N. The rows before start(0) and from start(N) on belong to no sequence.
  JFA_HOST_DEVICE int start(int n) const { return query_starts ? clamped(query_starts[n], 0, tokens) : n; }

  // If starts decrease, sequences overlap, and their queries may add up to more than `tokens`. Any result
  // will do then, but no list may overflow.
  JFA_HOST_DEVICE Sequence sequence(int n) const {
    const int first = start(n);
    return {first, larger(start(n + 1) - first, 0), clamped(lengths[n], 0, capacity()),
            traced_window ? clamped(*traced_window, -1, kMaxKeys) : window};
  }

  JFA_HOST_DEVICE bool serves(const Sequence& sequence) const { return sequence.queries >= fewest_queries; }

  // For an entry below `table_width`.
  JFA_HOST_DEVICE int page(int n, int entry) const {
    return clamped(page_table[int64_t{n} * table_width + entry], 0, pages - 1);
  }
};

// What a row's launch function takes.
struct Launch {
  Params params;
  std::function<void()> launch_decoding;  // If set, Hopper calls it right after launching its main kernel.
};

}  // namespace jfa::paged
