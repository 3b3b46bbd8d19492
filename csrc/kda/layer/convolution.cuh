// The short convolution with its SiLU and its norm, in one pass over memory each way. A thread takes four
// channels along a run of tokens, and keeps the last few in registers. The backward pass computes the forward
// one again from x.
#pragma once

#include "arch/fragment.cuh"
#include "kda/layer/params.h"
#include "kda/rows.h"
#include "runtime/launch.h"

namespace jfa::kda {

template <class Entry>
class Convolution {
  using Element = ElementOf<Entry::kRow.dtype>;
  static constexpr int kChannels = 4;
  static_assert(Entry::kRow.taps == kTaps);

 public:
  static constexpr int kThreads = 128;

  JFA_HOST_DEVICE static int ctas_per_run(const ConvolutionParams& p) {
    return divide_up(p.heads * p.dim, kThreads * kChannels);
  }

  // A thread beyond the last head repeats that one's work, for the shuffles' sake, and stores nothing.
  __device__ explicit Convolution(const ConvolutionParams& p) : p_(p) {
    const int channel = (blockIdx.x % ctas_per_run(p) * kThreads + threadIdx.x) * kChannels;
    const int batch = blockIdx.x / ctas_per_run(p) / p.runs, run = blockIdx.x / ctas_per_run(p) % p.runs;
    const int head = smaller(channel / p.dim, p.heads - 1), tokens = divide_up(p.length, p.runs);
    const int64_t all_heads = int64_t{batch} * p.heads + head;
    stores_ = channel < p.heads * p.dim;
    begin_ = smaller<int64_t>(int64_t{run} * tokens, p.length),
    end_ = begin_ + smaller(tokens, p.length - begin_);
    offset_ = (int64_t{batch} * p.length * p.heads + head) * p.dim + channel % p.dim;
    positions_ = p.positions + all_heads * p.length;
    share_ = (all_heads * p.runs + run) * kTaps * p.dim + channel % p.dim;
#pragma unroll
    for (int age = 0; age < kTaps; ++age) {
      const float* from = p.kernel + (all_heads * kTaps + kTaps - 1 - age) * p.dim + channel % p.dim;
      weights_[age] = *reinterpret_cast<const Four*>(from);
      window_[age] = unpack(load(p.x, begin_ - 1 - age));
    }
  }

  __device__ void forward() {
    walk<false>(end_, [&](int t, int reach, uint2) {
      Four y = convolve(reach);
      each([&](int c) { y[c] *= sigmoid(y[c]); });
      const float factor = p_.normalises ? rsqrtf(dot_over_head(y, y) + p_.epsilon) : 1.f;
      each([&](int c) { y[c] *= factor; });
      store(p_.out, t, y);
    });
  }

  // A token's gradient is whole once the three after it are done, so a run goes that far into the next.
  __device__ void backward() {
    Four d_weights[kTaps] = {}, d_window[kTaps] = {};
    walk<true>(end_ + kTaps - 1, [&](int t, int reach, uint2 d_out) {
      const Four d_y = through_activation(convolve(reach), unpack(d_out));
#pragma unroll
      for (int age = kTaps - 1; age >= 0; --age) {
        d_window[age] = age > 0 ? d_window[age - 1] : Four{};
        if (age > reach) continue;
        each([&](int c) { d_window[age][c] += d_y[c] * weights_[age][c]; });
        if (t < end_) each([&](int c) { d_weights[age][c] += d_y[c] * window_[age][c]; });
      }
      store(p_.d_x, t - (kTaps - 1), d_window[kTaps - 1]);
    });
#pragma unroll
    for (int age = 0; age < kTaps; ++age) {
      if (stores_)
        *reinterpret_cast<Four*>(p_.d_kernel + share_ + (kTaps - 1 - age) * p_.dim) = d_weights[age];
    }
  }

 private:
  struct alignas(16) Four {
    float values[kChannels];
    __device__ float& operator[](int c) { return values[c]; }
    __device__ float operator[](int c) const { return values[c]; }
  };

  template <class F>
  __device__ __forceinline__ static void each(F f) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) f(c);
  }

  // Calls f(token, the oldest age that its taps reach, its d_out) with the token in the window. Tokens are
  // loaded kTaps at a time and one turn ahead, so it may go past `end`. Past the row, no tap reaches
  // anything.
  template <bool WithGradient, class F>
  __device__ __forceinline__ void walk(int end, F f) {
    struct Token {
      uint2 x, d_out;
      int position;
    } next[kTaps];
    const auto fetch = [&](int t) -> Token {
      return {load(p_.x, t), WithGradient ? load(p_.d_out, t) : uint2{},
              positions_[smaller(t, p_.length - 1)]};
    };
#pragma unroll
    for (int i = 0; i < kTaps; ++i) next[i] = fetch(begin_ + i);
#pragma unroll 1
    for (int first = begin_; first < end; first += kTaps) {
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        const Token token = next[i];
        const int t = first + i;
        next[i] = fetch(smaller(t + kTaps, end - 1));
#pragma unroll
        for (int age = kTaps - 1; age > 0; --age) window_[age] = window_[age - 1];
        window_[0] = unpack(token.x);
        f(t, t < p_.length ? smaller(token.position, t) : -1, token.d_out);
      }
    }
  }

  __device__ Four convolve(int reach) const {
    Four y{};
#pragma unroll
    for (int age = kTaps - 1; age >= 0; --age) {
      if (age <= reach) each([&](int c) { y[c] += window_[age][c] * weights_[age][c]; });
    }
    return y;
  }

  // The gradient of the convolution's result y.
  __device__ Four through_activation(Four y, Four d) const {
    Four gate, silu;
    each([&](int c) { gate[c] = sigmoid(y[c]), silu[c] = y[c] * gate[c]; });
    if (p_.normalises) {
      const float factor = rsqrtf(dot_over_head(silu, silu) + p_.epsilon);
      const float along = dot_over_head(silu, d) * factor * factor;
      each([&](int c) { d[c] = (d[c] - along * silu[c]) * factor; });
    }
    each([&](int c) { d[c] *= gate[c] + silu[c] * (1.f - gate[c]); });
    return d;
  }

  __device__ static float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

  __device__ float dot_over_head(Four a, Four b) const {
    float sum = 0.f;
    each([&](int c) { sum += a[c] * b[c]; });
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const float other = __shfl_xor_sync(kWholeWarp, sum, distance);
      if (distance * kChannels < p_.dim) sum += other;
    }
    return sum;
  }

  __device__ int64_t offset_of(int t) const { return offset_ + int64_t{t} * (p_.heads * p_.dim); }

  // A token outside the row gets another's, which no tap reaches.
  __device__ uint2 load(const void* array, int t) const {
    const Element* from = static_cast<const Element*>(array) + offset_of(clamped(t, 0, p_.length - 1));
    return __ldg(reinterpret_cast<const uint2*>(from));
  }

  __device__ static Four unpack(uint2 words) {
    const auto value = [](uint32_t bits) { return float(Element::bitcast(bits)); };
    return {{value(words.x & 0xffff), value(words.x >> 16), value(words.y & 0xffff), value(words.y >> 16)}};
  }

  __device__ void store(void* array, int t, Four x) const {
    const uint2 words{pack_pair<Element>(x[0], x[1]), pack_pair<Element>(x[2], x[3])};
    if (stores_ && t >= begin_ && t < end_)
      *reinterpret_cast<uint2*>(static_cast<Element*>(array) + offset_of(t)) = words;
  }

  const ConvolutionParams& p_;
  bool stores_;
  int begin_, end_;
  int64_t offset_, share_;  // Of this thread's channels in the row's first token, and in `d_kernel`.
  const int32_t* positions_;
  Four weights_[kTaps], window_[kTaps];  // By age: 0 is the latest token.
};

template <class Entry, Pass Which>
__global__ void __launch_bounds__(Convolution<Entry>::kThreads)
    convolution_kernel(const __grid_constant__ ConvolutionParams p) {
  if constexpr (Which == Pass::kForward) {
    Convolution<Entry>{p}.forward();
  } else {
    Convolution<Entry>{p}.backward();
  }
}

template <class Entry>
cudaError_t launch_convolution(const ConvolutionParams& p, const Plan&, cudaStream_t stream) {
  using C = Convolution<Entry>;
  const auto kernel =
      p.d_out ? convolution_kernel<Entry, Pass::kBackward> : convolution_kernel<Entry, Pass::kForward>;
  return launch(kernel, {p.batch * p.runs * C::ctas_per_run(p), C::kThreads}, stream, p);
}

}  // namespace jfa::kda
