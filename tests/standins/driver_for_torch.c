/* The calls of the driver that only torch and the guard make. */
#include "tests/standins/driver.h"

#define NOT_SUPPORTED 801

EXPORTED cuda_result cuDevicePrimaryCtxGetState(cuda_device device, unsigned *flags, int *active);
cuda_result cuDevicePrimaryCtxGetState(cuda_device device, unsigned *flags, int *active) {
    *flags = 0;
    *active = driver_has_context(device);
    return DRIVER_OK;
}

EXPORTED cuda_result cuCtxGetCurrent(cuda_context *context);
cuda_result cuCtxGetCurrent(cuda_context *context) {
    *context = driver_current_context();
    return DRIVER_OK;
}

EXPORTED cuda_result cuGetErrorString(cuda_result error, const char **text);
cuda_result cuGetErrorString(cuda_result error, const char **text) {
    return standin_cuGetErrorName(error, text);
}

EXPORTED cuda_result cuThreadExchangeStreamCaptureMode(unsigned *mode);
cuda_result cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    unsigned before = *stream_capture_mode();
    *stream_capture_mode() = *mode;
    *mode = before;
    return DRIVER_OK;
}

/* The stand-in writes no log for the callback. */
EXPORTED cuda_result cuLogsRegisterCallback(void *callback, void *data, void **handle);
cuda_result cuLogsRegisterCallback(void *callback, UNUSED void *data, void **handle) {
    *handle = callback;
    return DRIVER_OK;
}

EXPORTED cuda_result cuLogsUnregisterCallback(void *handle);
cuda_result cuLogsUnregisterCallback(UNUSED void *handle) {
    return DRIVER_OK;
}

#define MISSING(symbol) NOT_MODELLED(symbol, NOT_SUPPORTED)
MISSING(cuFuncGetAttribute)
MISSING(cuFuncSetAttribute)
MISSING(cuFuncSetCacheConfig)
MISSING(cuLaunchCooperativeKernel)
MISSING(cuLaunchKernelEx)
MISSING(cuLinkAddData_v2)
MISSING(cuLinkComplete)
MISSING(cuLinkCreate_v2)
MISSING(cuModuleLoad)
MISSING(cuModuleLoadData)
MISSING(cuOccupancyMaxActiveBlocksPerMultiprocessor)
MISSING(cuPointerGetAttribute)
MISSING(cuTensorMapEncodeTiled)
