// The soft cap's tanh. The hardware's has 11 bits, too few for a logit near a cap of 50.
#pragma once

#include "attention/score/softmax.cuh"

namespace jfa::attention {

struct Tanh {
  float value, slope;
};

// Up to here, a polynomial has a relative error below 1e-6, and leaves the exponential units to the softmax.
constexpr float kSmallTanhArgument = 0.5f;

__device__ inline Tanh small_tanh(float x) {
  const float square = __fmul_rn(x, x);
  const float ratio = fmaf(fmaf(fmaf(-0.04475022f, square, 0.13205348f), square, -0.33328158f), square, 1);
  const float value = __fmul_rn(x, ratio);
  return {value, fmaf(-value, value, 1)};
}

// The same bits as small_tanh() where that serves, so a logit does not depend on its neighbours in a block.
__device__ inline Tanh any_tanh(float x) {
  const float sigmoid = __fdividef(1, fast_exp2(__fmul_rn(2 * kLog2E, fabsf(x))) + 1);  // Of -2 |x|.
  // 1 - tanh^2 would cancel near the cap. Saturating is free, and keeps a hidden NaN out of the gradient.
  return {fabsf(x) <= kSmallTanhArgument ? small_tanh(x).value : copysignf(fmaf(-2, sigmoid, 1), x),
          __saturatef(sigmoid * fmaf(-4, sigmoid, 4))};
}

// Whether small_tanh() serves all of the warp's products, which `to_argument` turns into its arguments.
template <int Columns>
__device__ __forceinline__ bool are_all_small(Fragment<Columns>& products, float to_argument) {
  float chains[4] = {};
  products.for_each([&](float product, int r, int c) {
    chains[2 * r + c % 2] = fmaxf(chains[2 * r + c % 2], fabsf(product));
  });
  const float largest = fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3]));
  return __all_sync(kWholeWarp, fabsf(__fmul_rn(largest, to_argument)) <= kSmallTanhArgument);
}

}  // namespace jfa::attention
