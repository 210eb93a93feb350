/* Between the parts of the stand-in for libcuda.so.1. */
#pragma once

#include "tests/standins/driver_services.h"

CUDA_FUNCTIONS(STANDIN_DECLARE)

/* For a call that needs a context: returns its injected error, or the error that its misuse earns. */
cuda_result driver_enter(const char *call, struct fault *ret);
/* After a fault on the device, every later call in the context fails. */
void driver_poison(cuda_result error);
int driver_version(void);
cuda_context driver_current_context(void);
bool driver_has_context(cuda_device device);
/* Starts the thread that runs queued work while the host does something else. */
void stream_start_device(void);

/* driver_services.h describes these. */
cuda_result driver_start_runtime(void);
bool driver_serves_script(void);
const struct machine_gpu *driver_gpu(int ordinal);
const struct machine_gpu *driver_current_gpu(void);
void driver_use_gpu(int ordinal);
void driver_lock(void);
void driver_unlock(void);
void *memory_bytes(cuda_pointer pointer, size_t size);
cuda_result stream_enqueue(cuda_stream stream, work_step *step, void *work);
cuda_result stream_wait_until(wait_condition *condition, void *subject);
cuda_result stream_drain(bool non_blocking_too);
cuda_result stream_synchronize(cuda_stream stream);
bool stream_is_idle(cuda_stream stream);
bool stream_is_capturing(cuda_stream stream);
void stream_join_capture(cuda_stream stream);
void stream_end_capture(void);
unsigned *stream_capture_mode(void);
