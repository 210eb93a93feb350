/* The stand-in driver's memory. A device address faults on the host. The bytes behind it lie elsewhere,
 * start as garbage, and end at a page that stops a kernel which runs past them. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/standins/driver.h"

#define GARBAGE 0xcd
#define ALIGNMENT 8
#define ALLOCATION_MAX_BYTES ((size_t)4 << 30)

struct allocation {
    struct allocation *next;
    cuda_pointer address;
    size_t size;
    unsigned char *bytes;
    unsigned char *pages;
    size_t pages_size;
};

struct fill {
    void *bytes;
    size_t size;
    unsigned char value;
};

static struct allocation *allocations;

static size_t round_up(size_t size, size_t unit) {
    return (size + unit - 1) / unit * unit;
}

void *memory_bytes(cuda_pointer pointer, size_t size) {
    unsigned char *bytes = NULL;
    driver_lock();
    for (const struct allocation *at = allocations; at && !bytes; at = at->next)
        if (pointer >= at->address && pointer - at->address < at->size &&
            size <= at->size - (pointer - at->address))
            bytes = at->bytes + (pointer - at->address);
    driver_unlock();
    return bytes;
}

cuda_result standin_cuMemAlloc(cuda_pointer *pointer, size_t size) {
    struct fault fault;
    cuda_result error = driver_enter(THIS_CALL, &fault);
    if (error)
        return error;
    if (size == 0)
        return breach(DRIVER_INVALID_VALUE, "cuMemAlloc of 0 bytes");
    if (size > ALLOCATION_MAX_BYTES)
        return DRIVER_OUT_OF_MEMORY;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t span = round_up(size, page);
    /* The device's addresses, the bytes, and a guard page. */
    unsigned char *start = mmap(NULL, 2 * span + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + span, span, PROT_READ | PROT_WRITE) < 0)
        return DRIVER_OUT_OF_MEMORY;
    memset(start + span, GARBAGE, span);
    struct allocation *made = must_alloc(1, sizeof *made);
    driver_lock();
    *made = (struct allocation){.next = allocations,
                                .address = (uintptr_t)start,
                                .size = size,
                                .bytes = start + 2 * span - round_up(size, ALIGNMENT),
                                .pages = start + span,
                                .pages_size = span};
    allocations = made;
    driver_unlock();
    *pointer = made->address;
    return DRIVER_OK;
}

static struct allocation *take_allocation(cuda_pointer pointer) {
    driver_lock();
    struct allocation **link = &allocations;
    while (*link && (*link)->address != pointer)
        link = &(*link)->next;
    struct allocation *found = *link;
    if (found)
        *link = found->next;
    driver_unlock();
    return found;
}

cuda_result standin_cuMemFree(cuda_pointer pointer) {
    struct fault fault;
    cuda_result error = driver_enter(THIS_CALL, &fault);
    if (error || (error = stream_drain(true)))
        return error;
    AUTO_FREE struct allocation *found = take_allocation(pointer);
    if (!found)
        return breach(DRIVER_INVALID_VALUE, "cuMemFree of an address that is not allocated");
    /* The addresses stay reserved, so that a stale pointer never becomes valid again. */
    madvise(found->pages, found->pages_size, MADV_DONTNEED);
    mprotect(found->pages, found->pages_size, PROT_NONE);
    return DRIVER_OK;
}

static cuda_result enter_range(const char *call, cuda_pointer pointer, size_t size, struct fault *fault) {
    cuda_result error = driver_enter(call, fault);
    if (!error && size > 0 && !memory_bytes(pointer, size))
        return breach(DRIVER_INVALID_VALUE, "%s of %zu bytes outside device memory", call, size);
    return error;
}

cuda_result standin_cuMemcpyHtoD(cuda_pointer to, const void *from, size_t size) {
    struct fault fault;
    cuda_result error = enter_range(THIS_CALL, to, size, &fault);
    if (error || size == 0 || (error = stream_drain(false)))
        return error;
    fault_flip(&fault, memcpy(memory_bytes(to, size), from, size), size);
    return DRIVER_OK;
}

cuda_result standin_cuMemcpyDtoH(void *to, cuda_pointer from, size_t size) {
    struct fault fault;
    cuda_result error = enter_range(THIS_CALL, from, size, &fault);
    if (error || size == 0 || (error = stream_drain(false)))
        return error;
    fault_flip(&fault, memcpy(to, memory_bytes(from, size), size), size);
    return DRIVER_OK;
}

static cuda_result run_fill(void *work) {
    const struct fill *fill = work;
    memset(fill->bytes, fill->value, fill->size);
    return DRIVER_OK;
}

cuda_result standin_cuMemsetD8(cuda_pointer to, unsigned char value, size_t size) {
    struct fault fault;
    cuda_result error = enter_range(THIS_CALL, to, size, &fault);
    if (error || size == 0)
        return error;
    struct fill *fill = must_alloc(1, sizeof *fill);
    *fill = (struct fill){.bytes = memory_bytes(to, size), .size = size, .value = value};
    return stream_enqueue(NULL, run_fill, fill);
}
