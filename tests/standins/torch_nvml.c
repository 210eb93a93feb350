/* The calls of NVML that only torch makes, or insists on finding. */
#include "tests/standins/nvml_standin.h"

/* torch counts the GPUs this way, without starting CUDA. */
EXPORTED nvml_result nvmlInit(void);
nvml_result nvmlInit(void) {
    return standin_nvmlInit();
}

#define MISSING(symbol) NOT_MODELLED(symbol, NVML_NOT_SUPPORTED)
MISSING(nvmlDeviceGetComputeRunningProcesses)
MISSING(nvmlDeviceGetGpuFabricInfoV)
MISSING(nvmlDeviceGetHandleByPciBusId_v2)
MISSING(nvmlDeviceGetNvLinkRemoteDeviceType)
MISSING(nvmlDeviceGetNvLinkRemotePciInfo_v2)
MISSING(nvmlSystemGetCudaDriverVersion_v2)
