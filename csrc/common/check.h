// Argument errors. They reach Python as a RuntimeError with the given message.
#pragma once

#include <sstream>
#include <stdexcept>

namespace fastdet {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace fastdet

// The message is built only on failure.
#define FASTDET_CHECK(condition, ...)               \
  do {                                              \
    if (!(condition)) ::fastdet::fail(__VA_ARGS__); \
  } while (false)
