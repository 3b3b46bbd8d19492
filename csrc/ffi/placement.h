// What every kernel assumes about where its buffers lie. XLA can pass pointers into a larger array, which
// need not satisfy it. jax_flashattn/_core/custom_call.py prevents that; this turns any case that it misses
// into an error.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace jfa {

constexpr uintptr_t kAlignment = 16;  // In bytes, for TMA and for the widest loads.

struct Placement {
  std::string_view name;
  uintptr_t address;
  size_t bytes;
  bool is_result;

  bool overlaps(const Placement& other) const {
    return bytes > 0 && other.bytes > 0 && address < other.address + other.bytes &&
           other.address < address + bytes;
  }
};

// Says what is wrong, if anything. Operands are only read, and so may overlap each other.
inline std::optional<std::string> find_misplacement(std::span<const Placement> buffers) {
  for (const Placement& buffer : buffers) {
    if (buffer.bytes > 0 && buffer.address % kAlignment != 0) {
      return std::string(buffer.name) + " does not start on a multiple of " + std::to_string(kAlignment) +
             " bytes. Unset JAX_FLASHATTN_ALIGNED_SLICES, or add --xla_gpu_enable_dynamic_slice_fusion=false "
             "to XLA_FLAGS";
    }
    for (const Placement& other : buffers) {
      if (buffer.is_result && &other != &buffer && buffer.overlaps(other)) {
        return "the result " + std::string(buffer.name) + " overlaps " + std::string(other.name) +
               ". Add --xla_gpu_enable_dynamic_slice_fusion=false to XLA_FLAGS";
      }
    }
  }
  return std::nullopt;
}

}  // namespace jfa
