// Tile logic compiles for the host too, so that a machine without a GPU can test it.
#pragma once

#ifdef __CUDACC__
#define JFA_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define JFA_HOST_DEVICE inline
#endif

namespace jfa {

// For a >= 0 and b > 0.
template <class Int>
JFA_HOST_DEVICE constexpr Int divide_up(Int a, int b) {
  return (a + b - 1) / b;
}

template <class Int>
JFA_HOST_DEVICE constexpr Int round_up(Int a, int b) {
  return divide_up(a, b) * b;
}

template <class Int>
JFA_HOST_DEVICE constexpr Int smaller(Int a, Int b) {
  return a < b ? a : b;
}

template <class Int>
JFA_HOST_DEVICE constexpr Int larger(Int a, Int b) {
  return a < b ? b : a;
}

template <class Int>
JFA_HOST_DEVICE constexpr Int clamped(Int x, Int low, Int high) {
  return smaller(larger(x, low), high);
}

}  // namespace jfa
