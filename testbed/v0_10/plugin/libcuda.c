/* Stands in for libcuda.so.1, which NIXL 0.6 links. It says that all memory is on the
 * GPU named by STAGEWISE_TESTBED_GPU, so NIXL's own check of device ids runs. */
#include <stdlib.h>

enum { CONTEXT = 1, MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9 };
enum { DEVICE_MEMORY = 2, NO_DEVICE = 100 };

int cuPointerGetAttributes(unsigned count, int *names, void **values, size_t pointer) {
  const char *gpu = getenv("STAGEWISE_TESTBED_GPU");
  while (count--) switch (names[count]) {
      case CONTEXT: *(const void **)values[count] = "any"; break;
      case MEMORY_TYPE: *(int *)values[count] = DEVICE_MEMORY; break;
      case IS_MANAGED: *(int *)values[count] = 0; break;
      case DEVICE_ORDINAL: *(int *)values[count] = gpu ? atoi(gpu) : 0; break;
    }
  return 0;
}

int cuCtxSetCurrent(void *context) { return 0; }

#define FAILS(name) int name(void) { return NO_DEVICE; }
FAILS(cuCtxGetCurrent)
FAILS(cuCtxPopCurrent_v2)
FAILS(cuCtxPushCurrent_v2)
FAILS(cuDeviceGet)
FAILS(cuDevicePrimaryCtxRelease_v2)
FAILS(cuDevicePrimaryCtxRetain)
