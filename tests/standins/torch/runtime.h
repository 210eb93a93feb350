/* Between the parts of the stand-in for the CUDA runtime. It is preloaded, so its functions take the place of
 * those in the wheel's libcudart. The numbers of its errors are the driver's. */
#pragma once

#include "tests/standins/driver_services.h"

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

/* Set once runtime_start has succeeded. */
extern const struct driver_services *driver;

/* Loads and initialises the driver, the first time. Fails in the child of a process that has done so. */
cudaError_t runtime_start(void);
/* Keeps an error for cudaGetLastError, and returns it. */
cudaError_t runtime_result(unsigned error);
