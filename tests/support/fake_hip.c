/* A stand-in for libamdhip64, for hosts with no AMD GPU. It is compiled against HIP's own header,
 * so the signatures, constants and structure layouts that it accepts are HIP's.
 * It logs each launch to HIP_LOG. A kernel's name chooses how it ends. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char *arena;
static size_t arena_size;
static const char *running = "";

hipError_t hipInit(unsigned int flags) { return hipSuccess; }
hipError_t hipGetDeviceCount(int *count) { *count = 1; return hipSuccess; }
hipError_t hipSetDevice(int device) { return hipSuccess; }
const char *hipGetErrorName(hipError_t error) { return error == hipErrorIllegalAddress ? "hipErrorIllegalAddress" : "hipErrorInvalidImage"; }
hipError_t hipDeviceGetName(char *name, int length, hipDevice_t device) { strcpy(name, "stand-in"); return hipSuccess; }
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
    memset(properties, 0, sizeof *properties);
    strcpy(properties->gcnArchName, "gfx942:sramecc+:xnack-");
    return hipSuccess;
}
hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    *value = 65536;
    return attribute == hipDeviceAttributeMaxSharedMemoryPerBlock ? hipSuccess : hipErrorInvalidValue;
}
hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function) {
    *value = 1024;
    return attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? hipSuccess : hipErrorInvalidValue;
}
hipError_t hipMemGetInfo(size_t *free, size_t *total) { *free = *total = 16 << 20; return hipSuccess; }
hipError_t hipMalloc(void **pointer, size_t size) { *pointer = arena = malloc(arena_size = size); return hipSuccess; }
hipError_t hipMemsetD8(hipDeviceptr_t start, unsigned char value, size_t size) { memset(start, value, size); return hipSuccess; }
hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    *module = (hipModule_t)arena;
    return ((const unsigned short *)image)[9] == 224 ? hipSuccess : hipErrorInvalidImage;
}
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    *function = (hipFunction_t)strdup(name);
    return strcmp(name, "refused") ? hipSuccess : hipErrorInvalidImage;
}
hipError_t hipModuleUnload(hipModule_t module) { return hipSuccess; }

static int in_arena(void *argument) { return (size_t)(*(char **)argument - arena) < arena_size; }

static hipError_t launch(const char *how, hipFunction_t function, unsigned blocks, unsigned threads, void **arguments) {
    FILE *log = fopen(getenv("HIP_LOG"), "a");
    running = (const char *)function;
    fprintf(log, "%s %s blocks=%u threads=%u pointers=%d n=%d memory=%zu\n", running, how, blocks, threads,
            in_arena(arguments[0]) + in_arena(arguments[1]), *(int *)arguments[2], arena_size >> 20);
    fclose(log);
    return hipSuccess;
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                 unsigned bz, unsigned shared, hipStream_t stream, void **arguments, void **extra) {
    return launch("plain", function, gx * gy * gz, bx * by * bz, arguments);
}
hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                            unsigned by, unsigned bz, unsigned shared, hipStream_t stream, void **arguments) {
    return launch("cooperative", function, gx * gy * gz, bx * by * bz, arguments);
}
hipError_t hipDeviceSynchronize(void) {
    if (!strcmp(running, "hangs")) pause();
    if (!strcmp(running, "aborts")) abort();
    return strcmp(running, "faults") ? hipSuccess : hipErrorIllegalAddress;
}
