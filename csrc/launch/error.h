// Errors, as the Python exception type to raise and its message.
#pragma once

#include <sstream>
#include <string>

namespace normfuse {

struct Error {
  const char* kind;
  std::string message;
};

template <class... Pieces>
std::string text(const Pieces&... pieces) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << pieces);
  return stream.str();
}

template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void raise(const char* kind, const Pieces&... pieces) {
  throw Error{kind, text(pieces...)};
}

constexpr const char* kTypeError = "TypeError";
constexpr const char* kValueError = "ValueError";
constexpr const char* kRuntimeError = "RuntimeError";

}  // namespace normfuse
