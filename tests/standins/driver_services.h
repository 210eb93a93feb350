/* What the stand-in driver offers to the other stand-ins, in the place of the real driver's private
 * interface. torch/kernels.cpp includes this too. */
#pragma once

#include "common/gpu/cuda_driver.h"
#include "tests/standins/standin.h"

/* Queued work. It is called until it returns something other than DRIVER_NOT_READY, and then freed. It runs
 * under the driver's lock, on any thread, and must not block. */
typedef cuda_result work_step(void *work);
/* Called under the driver's lock. */
typedef bool wait_condition(void *subject);

#define DRIVER_SERVICES_SYMBOL "standin_driver_services"
struct driver_services {
    /* Initialises the driver for a script, which reaches it through the CUDA runtime. */
    cuda_result (*start_runtime)(void);
    /* Whether that has happened. If not, the caller is gpurun itself, which is held to stricter rules. */
    bool (*serves_script)(void);
    int (*version)(void);

    /* The visible GPU of that number, or NULL. */
    const struct machine_gpu *(*gpu)(int ordinal);
    /* The GPU of this thread's context, or NULL. A script's thread starts on the first GPU. */
    const struct machine_gpu *(*current_gpu)(void);
    void (*use_gpu)(int ordinal);

    /* One recursive lock for the whole process. Nobody waits while holding it. */
    void (*lock)(void);
    void (*unlock)(void);

    cuda_result (*allocate)(cuda_pointer *pointer, size_t size);
    cuda_result (*release)(cuda_pointer pointer);
    /* Where a range of device memory really is, or NULL if it is not within one allocation. */
    void *(*bytes)(cuda_pointer pointer, size_t size);

    cuda_result (*create_stream)(cuda_stream *stream, unsigned flags);
    /* Takes over `work` in any case. Returns at once unless the queue is full. A capturing stream drops it.
     */
    cuda_result (*enqueue)(cuda_stream stream, work_step *step, void *work);
    /* Blocks the host while all streams advance. */
    cuda_result (*wait_until)(wait_condition *condition, void *subject);
    /* Waits for the default stream and the blocking ones, or for every stream. */
    cuda_result (*drain)(bool non_blocking_too);
    cuda_result (*synchronize)(cuda_stream stream);
    bool (*is_idle)(cuda_stream stream);

    bool (*is_capturing)(cuda_stream stream);
    void (*join_capture)(cuda_stream stream);
    /* For every stream that has joined. */
    void (*end_capture)(void);
    /* This thread's mode, as cuThreadExchangeStreamCaptureMode sets it. It starts as 0, the global one. */
    unsigned *(*capture_mode)(void);
};
