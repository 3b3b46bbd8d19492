// What the handlers of the grouped products share. They launch a kernel for each example of a batch.
#pragma once

#include <climits>

#include "ffi/call.h"
#include "grouped_gemm/params.h"

namespace jfa::grouped {

// The kernels index rows, columns and tiles in 32 bits, with room to overshoot; only offsets take 64.
inline int checked_size(const std::string& name, int64_t size, int multiple = 1) {
  constexpr int64_t kLimit = INT_MAX - 1024;
  const std::string text = name + " is " + std::to_string(size);
  if (size > kLimit)
    throw Unsupported(text, "Split the call: the kernels take at most " + std::to_string(kLimit));
  if (size < 1 || size % multiple != 0)
    fail(text + "; expected a positive multiple of " + std::to_string(multiple));
  return size;
}

inline Activation parse_activation(const std::string& name) {
  if (name == "none") return Activation::kNone;
  if (name == "relu") return Activation::kRelu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "silu") return Activation::kSilu;
  if (name == "swiglu") return Activation::kSwiglu;
  fail("unknown activation '" + name + "'");
}

// A buffer as one array for each example, which is an index of the batch axes. Null if the call lacks it.
class Batched {
 public:
  Batched() = default;

  // With `broadcasts`, the examples share an array along any batch axis where the buffer has size 1.
  Batched(Call& call, const std::string& name, DType dtype, const Shape& trailing, bool broadcasts = false)
      : data_(static_cast<char*>(call[name].data)), dtype_(dtype), batch_shape_(call.batch_shape()) {
    const Buffer& buffer = call[name];
    Shape expected = batch_shape_;
    expected.insert(expected.end(), trailing.begin(), trailing.end());
    strides_.resize(batch_shape_.size());
    int64_t stride = count_elements(trailing) * element_bytes(dtype);
    for (size_t axis = strides_.size(); axis-- > 0; stride *= expected[axis]) {
      if (broadcasts && axis < buffer.shape.size() && buffer.shape[axis] == 1) expected[axis] = 1;
      strides_[axis] = expected[axis] == 1 ? 0 : stride;
    }
    if (buffer.shape != expected || buffer.dtype != dtype) {
      fail(name + " is " + std::string(name_of(buffer.dtype)) + to_string(buffer.shape) + "; expected " +
           std::string(name_of(dtype)) + to_string(expected));
    }
  }

  template <class T = void>
  T* at(int64_t example) const {
    int64_t offset = 0;
    for (size_t axis = strides_.size(); axis-- > 0; example /= batch_shape_[axis]) {
      offset += example % batch_shape_[axis] * strides_[axis];
    }
    return reinterpret_cast<T*>(data_ + offset);
  }

  template <class Void>
  Floats<Void> floats_at(int64_t example) const {
    return {at(example), dtype_ == DType::kFloat32};
  }

 private:
  static int element_bytes(DType dtype) {
    return dtype == DType::kFloat8E4m3fn ? 1 : dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 2;
  }

  char* data_ = nullptr;
  DType dtype_ = DType::kOther;
  Shape batch_shape_, strides_;  // Strides are in bytes.
};

inline Batched optional(Call& call, const std::string& name, DType dtype, const Shape& trailing) {
  return call.has(name) ? Batched(call, name, dtype, trailing) : Batched();
}

}  // namespace jfa::grouped
