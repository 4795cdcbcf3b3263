#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>

namespace katydid::python {

// The table of C functions that DLPack 1.3 lets a tensor's type offer. It is spelled out here since the
// header that the build has is older. Each returns 0 if it succeeds, and none waits for the GPU.
struct Exchange {
  DLPackVersion version;
  const Exchange* older;
  // Needs no GIL, and reports through `complain`. The others set a Python exception.
  int (*allocate)(DLTensor* like, DLManagedTensorVersioned** out, void* context,
                  void (*complain)(void* context, const char* kind, const char* message));
  int (*export_tensor)(void* object, DLManagedTensorVersioned** out);
  int (*import_tensor)(DLManagedTensorVersioned* tensor, void** object);
  int (*view_tensor)(void* object, DLTensor* out);  // may be null
  int (*current_stream)(DLDeviceType type, int32_t device, void** stream);
};

inline constexpr uint8_t kFloat8Code = 10;  // E4M3 without infinities

}  // namespace katydid::python
