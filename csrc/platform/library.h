// A shared library opened at run time, for the life of the process.
#pragma once

#include <dlfcn.h>

#include <initializer_list>

#include "launch/error.h"

namespace normfuse {

class Library {
 public:
  // Prefers a copy that is already loaded: the host's streams and memory belong to that one.
  explicit Library(std::initializer_list<const char*> names) {
    for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (const char* name : names) {
        if ((handle_ = dlopen(name, mode))) return;
      }
    }
    raise(kRuntimeError, "cannot open ", *names.begin(), "; install the GPU's driver");
  }

  // Both drivers' functions return an int status.
  template <class... Arguments>
  int (*find(const char* name) const)(Arguments...) {
    void* symbol = dlsym(handle_, name);
    if (!symbol) raise(kRuntimeError, "the GPU's driver lacks ", name, "; update it");
    return reinterpret_cast<int (*)(Arguments...)>(symbol);
  }

 private:
  void* handle_;
};

}  // namespace normfuse
