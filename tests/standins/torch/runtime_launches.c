/* Device code is not run. A kernel that kernels.cpp has not replaced must fail, rather than leave wrong
 * numbers. The exception is that of torch.cuda._sleep, with which a test keeps a stream busy. */
#include <stdint.h>
#include <string.h>
#include <time.h>

#include "tests/standins/torch/runtime.h"

#define SLEEP_KERNEL "11spin_kernelEl" /* spin_kernel(long) */
/* The GPUs run at 1 GHz. */
#define CYCLES_PER_SECOND 1000000000

struct sleep {
    int64_t cycles;
    int64_t end; /* 0 until the stream has reached it. */
};

static const void *sleep_kernel;
static _Thread_local cudaStream_t pushed_stream;

static cuda_result run_sleep(void *work) {
    struct sleep *sleep = work;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = time.tv_sec * CYCLES_PER_SECOND + time.tv_nsec;
    if (!sleep->end)
        sleep->end = now + sleep->cycles;
    return now < sleep->end ? DRIVER_NOT_READY : DRIVER_OK;
}

cudaError_t cudaLaunchKernel(const void *func, UNUSED dim3 gridDim, UNUSED dim3 blockDim, void **args,
                             UNUSED size_t sharedMem, cudaStream_t stream) {
    cudaError_t error =
        func == sleep_kernel ? runtime_start() : runtime_result(cudaErrorNoKernelImageForDevice);
    if (error)
        return error;
    struct sleep *sleep = must_alloc(1, sizeof *sleep);
    sleep->cycles = *(int64_t *)args[0];
    return driver->enqueue(stream, run_sleep, sleep);
}

cudaError_t cudaLaunchKernelExC(UNUSED const cudaLaunchConfig_t *config, UNUSED const void *func,
                                UNUSED void **args) {
    return runtime_result(cudaErrorNoKernelImageForDevice);
}

/* What nvcc's code calls. No header for C declares these, so unused parameters at the end are left out. */

#define DEFINE(result, symbol, parameters)                                                                   \
    EXPORTED result symbol parameters;                                                                       \
    result symbol parameters

DEFINE(void **, __cudaRegisterFatBinary, (void)) {
    static void *handle[4];
    return handle;
}

DEFINE(void, __cudaRegisterFatBinaryEnd, (void)) {
}

DEFINE(void, __cudaUnregisterFatBinary, (void)) {
}

DEFINE(void, __cudaRegisterVar, (void)) {
}

DEFINE(void, __cudaRegisterFunction, (UNUSED void **binary, const void *function, const char *name)) {
    if (strstr(name, SLEEP_KERNEL))
        sleep_kernel = function;
}

DEFINE(cudaError_t, __cudaPushCallConfiguration,
       (UNUSED dim3 grid, UNUSED dim3 block, UNUSED size_t shared_bytes, cudaStream_t stream)) {
    pushed_stream = stream;
    return cudaSuccess;
}

DEFINE(cudaError_t, __cudaPopCallConfiguration,
       (UNUSED dim3 * grid, UNUSED dim3 *block, UNUSED size_t *shared_bytes, cudaStream_t *stream)) {
    *stream = pushed_stream;
    return cudaSuccess;
}

DEFINE(cudaError_t, __cudaGetKernel, (const void **kernel, const void *function)) {
    *kernel = function;
    return cudaSuccess;
}

DEFINE(cudaError_t, __cudaLaunchKernel,
       (const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
        cudaStream_t stream)) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
