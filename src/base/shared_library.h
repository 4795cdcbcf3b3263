#pragma once

#include <dlfcn.h>

#include <initializer_list>

#include "base/error.h"

namespace katydid {

// A library that is loaded on first use, so that the binary starts where it is not installed. It is never
// unloaded.
class SharedLibrary {
 public:
  // Takes the first of `names` that loads.
  SharedLibrary(std::initializer_list<const char*> names) {
    for (const char* name : names) {
      name_ = name;
      handle_ = dlopen(name, RTLD_NOW | RTLD_LOCAL);
      if (loaded()) return;
    }
  }

  bool loaded() const { return handle_ != nullptr; }

  template <typename Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (function == nullptr) fail("{} has no function {}", name_, symbol);
  }

 private:
  const char* name_ = nullptr;
  void* handle_ = nullptr;
};

}  // namespace katydid
