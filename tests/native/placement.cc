// Checks ffi/placement.h against a map of which buffers own each byte. Prints how many layouts it tried.
#include "ffi/placement.h"

#include <cstdio>
#include <random>
#include <vector>

using jfa::Placement;

static bool is_sound(const std::vector<Placement>& buffers) {
  int owners[256] = {}, writers[256] = {};
  for (const Placement& buffer : buffers) {
    if (buffer.bytes > 0 && buffer.address % 16 != 0) return false;
    for (size_t i = 0; i < buffer.bytes; ++i) {
      ++owners[buffer.address + i];
      writers[buffer.address + i] += buffer.is_result;
    }
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (writers[byte] > 0 && owners[byte] > 1) return false;
  }
  return true;
}

int main() {
  constexpr int kLayouts = 200'000;
  std::mt19937 random(0);
  int sound = 0;
  for (int layout = 0; layout < kLayouts; ++layout) {
    std::vector<Placement> buffers(1 + random() % 4);
    for (Placement& buffer : buffers) {
      const uintptr_t address = random() % 12 * 16 + (random() % 16 == 0 ? random() % 16 : 0);
      buffer = {"x", address, random() % 50, random() % 2 == 0};
    }
    if (jfa::find_misplacement(buffers).has_value() == is_sound(buffers)) {
      std::fprintf(stderr, "layout %d is judged wrongly\n", layout);
      return 1;
    }
    sound += is_sound(buffers);
  }
  std::printf("%d layouts, %d of them sound\n", kLayouts, sound);
  return sound < kLayouts / 4 || sound > kLayouts * 3 / 4;
}
