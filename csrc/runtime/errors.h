// The two ways in which reading or planning a call can fail.
#pragma once

#include <stdexcept>
#include <string>

namespace jfa {

// The call is malformed, which is a fault of the Python that made it.
[[noreturn]] inline void fail(const std::string& message) { throw std::invalid_argument(message); }

// The call is sound, but no kernel serves it, so Python takes the portable path. Neither text ends in a full
// stop.
struct Unsupported : std::invalid_argument {
  Unsupported(const std::string& reason, const std::string& remedy)
      : std::invalid_argument(reason + ". " + remedy + "."), reason(reason), remedy(remedy) {}

  std::string reason, remedy;
};

}  // namespace jfa
