// The element types that a kernel's buffers may have.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

namespace jfa {

enum class DType { kFloat64, kFloat32, kBfloat16, kFloat16, kFloat8E4m3fn, kInt32, kUint32, kBool, kOther };

// NumPy's names, in the same order.
constexpr std::string_view kDTypeNames[] = {"float64", "float32", "bfloat16", "float16",     "float8_e4m3fn",
                                            "int32",   "uint32",  "bool",     "another type"};

constexpr std::string_view name_of(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

inline DType parse_dtype(std::string_view name) {
  const auto known = std::span(kDTypeNames).first<static_cast<int>(DType::kOther)>();
  return static_cast<DType>(std::ranges::find(known, name) - known.begin());
}

template <class T>
constexpr DType dtype_of() {
  using Plain = std::remove_const_t<T>;
  static_assert(std::is_same_v<Plain, float> || std::is_same_v<Plain, int32_t> ||
                std::is_same_v<Plain, uint32_t>);
  return std::is_same_v<Plain, float>     ? DType::kFloat32
         : std::is_same_v<Plain, int32_t> ? DType::kInt32
                                          : DType::kUint32;
}

}  // namespace jfa
