/* The stand-in runtime's memory. Device memory is the driver's, so its addresses fault on the host. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/standins/torch/runtime.h"

struct pinned {
    struct pinned *next;
    uintptr_t start;
    size_t size;
};

/* A fill if `from` is NULL. */
struct copy {
    void *to;
    const void *from;
    size_t size;
    int value;
    unsigned char staged[];
};

static struct pinned *pinned_ranges;

static bool is_pinned(const void *pointer) {
    driver->lock();
    const struct pinned *at = pinned_ranges;
    while (at && (uintptr_t)pointer - at->start >= at->size)
        at = at->next;
    driver->unlock();
    return at;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = *total = MACHINE_GPU_BYTES;
    return runtime_start();
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    cuda_pointer pointer = 0;
    cudaError_t error = runtime_start();
    if (!error && size > 0)
        error = runtime_result(driver->allocate(&pointer, size));
    *devPtr = (void *)(uintptr_t)pointer;
    return error;
}

cudaError_t cudaFree(void *devPtr) {
    cudaError_t error = runtime_start();
    return error || !devPtr ? error : runtime_result(driver->release((uintptr_t)devPtr));
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, UNUSED unsigned flags) {
    cudaError_t error = runtime_start();
    if (error)
        return error;
    if (posix_memalign(pHost, (size_t)getpagesize(), size) != 0)
        return runtime_result(cudaErrorMemoryAllocation);
    struct pinned *range = must_alloc(1, sizeof *range);
    driver->lock();
    *range = (struct pinned){.next = pinned_ranges, .start = (uintptr_t)*pHost, .size = size};
    pinned_ranges = range;
    driver->unlock();
    return cudaSuccess;
}

/* Pinned memory is never given back, so a queued copy cannot outlive it. */
cudaError_t cudaFreeHost(UNUSED void *ptr) {
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    cudaError_t error = cudaGetDevice(&attributes->device);
    if (!error && driver->bytes((uintptr_t)ptr, 0))
        attributes->type = cudaMemoryTypeDevice;
    else if (!error && is_pinned(ptr))
        attributes->type = cudaMemoryTypeHost;
    return error;
}

static cuda_result run_copy(void *work) {
    const struct copy *copy = work;
    if (copy->from)
        memmove(copy->to, copy->from, copy->size);
    else
        memset(copy->to, copy->value, copy->size);
    return DRIVER_OK;
}

/* A source on the host is staged, so the caller may reuse it at once. A copy into pageable memory blocks. */
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, UNUSED enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    cudaError_t error = runtime_start();
    if (error || count == 0)
        return error;
    void *device_target = driver->bytes((uintptr_t)dst, count);
    const void *device_source = driver->bytes((uintptr_t)src, count);
    struct copy *copy = must_alloc(1, sizeof *copy + (device_source ? 0 : count));
    copy->to = device_target ? device_target : dst;
    copy->from = device_source ? device_source : memcpy(copy->staged, src, count);
    copy->size = count;
    driver->enqueue(stream, run_copy, copy);
    return device_target || is_pinned(dst) ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind) {
    cudaError_t error = cudaMemcpyAsync(dst, src, count, kind, NULL);
    return error ? error : cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    cudaError_t error = runtime_start();
    if (error || count == 0)
        return error;
    void *bytes = driver->bytes((uintptr_t)devPtr, count);
    if (!bytes)
        return runtime_result(cudaErrorInvalidValue);
    struct copy *fill = must_alloc(1, sizeof *fill);
    *fill = (struct copy){.to = bytes, .size = count, .value = value};
    return driver->enqueue(stream, run_copy, fill);
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count) {
    return cudaMemsetAsync(devPtr, value, count, NULL);
}
