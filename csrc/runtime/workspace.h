// The workspace is one more result of a call. XLA allocates it, and leaves it dirty.
#pragma once

#include <cstdint>

#include "runtime/host_device.h"

namespace jfa {

// Hands out one array after another. With no memory behind it, it only counts the bytes, so that one piece of
// code both sizes a workspace and lays it out.
class WorkspaceCursor {
 public:
  explicit WorkspaceCursor(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  // Null for an empty array.
  template <class T>
  T* take(int64_t count) {
    constexpr int kCacheLineBytes = 128;
    T* array = base_ && count > 0 ? reinterpret_cast<T*>(base_ + bytes_) : nullptr;
    bytes_ += round_up<int64_t>(count * sizeof(T), kCacheLineBytes);
    return array;
  }

  int64_t bytes() const { return bytes_; }

 private:
  char* base_;
  int64_t bytes_ = 0;
};

// `Workspace` is constructed from a cursor and `args`.
template <class Workspace, class... Args>
Workspace lay_out(void* base, const Args&... args) {
  WorkspaceCursor cursor(base);
  return Workspace(cursor, args...);
}

template <class Workspace, class... Args>
int64_t count_bytes(const Args&... args) {
  WorkspaceCursor cursor;
  Workspace{cursor, args...};
  return cursor.bytes();
}

}  // namespace jfa
