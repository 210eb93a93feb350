/* The calls of NVML that only torch makes, or insists on finding. */
#include <stdlib.h>
#include <string.h>

#include "tests/standins/nvml_standin.h"

/* torch counts the GPUs this way, without starting CUDA. */
EXPORTED nvml_result nvmlInit(void);
nvml_result nvmlInit(void) {
    return standin_nvmlInit();
}

/* These two serve torch's out-of-memory message, which then lists no other process. */

EXPORTED nvml_result nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvml_device *device);
nvml_result nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvml_device *device) {
    unsigned long bus = strtoul(address + strlen("00000000:"), NULL, 16);
    nvml_result error = NVML_OK;
    for (unsigned index = 0; !(error = standin_nvmlDeviceGetHandleByIndex(index, device)); index++)
        if (machine_bus(&(*device)->gpu) == bus)
            break;
    return error;
}

EXPORTED nvml_result nvmlDeviceGetComputeRunningProcesses(nvml_device device, unsigned *count);
nvml_result nvmlDeviceGetComputeRunningProcesses(nvml_device device, unsigned *count) {
    *count = 0;
    return enter_device(__func__, device);
}

#define MISSING(symbol) NOT_MODELLED(symbol, NVML_NOT_SUPPORTED)
MISSING(nvmlDeviceGetGpuFabricInfoV)
MISSING(nvmlDeviceGetNvLinkRemoteDeviceType)
MISSING(nvmlDeviceGetNvLinkRemotePciInfo_v2)
MISSING(nvmlSystemGetCudaDriverVersion_v2)
