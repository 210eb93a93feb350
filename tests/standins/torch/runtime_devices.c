/* The stand-in runtime's start, errors and devices, which are those of the stand-in driver. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/standins/torch/runtime.h"

const struct driver_services *driver;

static void *driver_library;
static cudaError_t start_error;
static pid_t started_in;
static _Thread_local cudaError_t last_error;
static _Thread_local int current_device;

/* Only in a process that has loaded torch. */
static void replace_kernels(void) {
    if (!dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD))
        return;
    void *kernels = dlopen(KERNELS_LIBRARY, RTLD_NOW);
    void (*replace)(const struct driver_services *) =
        kernels ? dlsym(kernels, "standin_replace_kernels") : NULL;
    if (!replace)
        fatal_breach("the stand-in was built for another torch: %s", dlerror());
    replace(driver);
}

static void start_once(void) {
    started_in = getpid();
    driver_library = dlopen(CUDA_LIBRARY, RTLD_NOW);
    driver = driver_library ? dlsym(driver_library, DRIVER_SERVICES_SYMBOL) : NULL;
    start_error = driver ? driver->start_runtime() : cudaErrorInsufficientDriver;
    if (!start_error)
        replace_kernels();
}

cudaError_t runtime_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
    return runtime_result(started_in == getpid() ? start_error : cudaErrorInitializationError);
}

cudaError_t runtime_result(unsigned error) {
    if (error)
        last_error = error;
    return error;
}

cudaError_t cudaPeekAtLastError(void) {
    return last_error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

static cudaError_t enter_device(int device) {
    cudaError_t error = runtime_start();
    return error || driver->gpu(device) ? error : runtime_result(cudaErrorInvalidDevice);
}

cudaError_t cudaGetDeviceCount(int *count) {
    cudaError_t error = runtime_start();
    for (*count = 0; !error && driver->gpu(*count);)
        ++*count;
    return error;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return runtime_start();
}

cudaError_t cudaSetDevice(int device) {
    cudaError_t error = enter_device(device);
    if (!error)
        driver->use_gpu(current_device = device);
    return error;
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    *driverVersion = runtime_start() == cudaErrorInsufficientDriver ? 0 : driver->version();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    cudaError_t error = enter_device(device);
    if (error)
        return error;
    const struct machine_gpu *gpu = driver->gpu(device);
    *prop = (struct cudaDeviceProp){
        .major = gpu->capability / 10,
        .minor = gpu->capability % 10,
        .pciBusID = (int)machine_bus(gpu),
        .totalGlobalMem = MACHINE_GPU_BYTES,
        .multiProcessorCount = 100,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .sharedMemPerBlock = 48 << 10,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {65535, 65535, 65535},
    };
    machine_name(gpu, prop->name, sizeof prop->name);
    machine_uuid_bytes(gpu, prop->uuid.bytes);
    return cudaSuccess;
}

/* What torch asks this way is whether a feature exists, or a size that no CPU kernel needs. */
cudaError_t cudaDeviceGetAttribute(int *value, UNUSED enum cudaDeviceAttr attr, int device) {
    *value = 1;
    return enter_device(device);
}

cudaError_t cudaDeviceGetPCIBusId(char *pciBusId, int len, int device) {
    cudaError_t error = enter_device(device);
    if (!error)
        snprintf(pciBusId, (size_t)len, "0000:%02X:00.0", machine_bus(driver->gpu(device)));
    return error;
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, UNUSED int peerDevice) {
    *canAccessPeer = 0;
    return enter_device(device);
}

static unsigned missing_driver_call(void) {
    return breach(cudaErrorNotSupported, "the stand-in does not model a call that torch has looked up");
}

/* torch looks up many of the driver's functions at once, and insists on finding them. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr, UNUSED unsigned cudaVersion,
                                             UNUSED unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *driverStatus) {
    cudaError_t error = runtime_start();
    if (error)
        return error;
    *funcPtr = dlsym(driver_library, symbol);
    if (!*funcPtr)
        *funcPtr = (void *)missing_driver_call;
    if (driverStatus)
        *driverStatus = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
