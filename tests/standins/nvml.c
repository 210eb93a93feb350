/* The stand-in for libnvidia-ml.so.1. It ignores CUDA_VISIBLE_DEVICES, and lists the GPUs against the PCI
 * order, because NVML promises none. */
#include <stdio.h>
#include <string.h>

#include "tests/standins/nvml_standin.h"

#define TEXT_BYTES 96
#define INSTANCES_MAX 7

NVML_FUNCTIONS(STANDIN_EXPORT)

static struct nvmlDevice_st devices[MACHINE_GPUS_MAX];
static unsigned device_count;
static struct nvmlDevice_st instances[MACHINE_GPUS_MAX][INSTANCES_MAX];

nvml_result enter(const char *call) {
    nvml_result error = fault_at(call).error;
    return error || device_count > 0 ? error : breach(NVML_UNINITIALIZED, "%s before nvmlInit", call);
}

nvml_result enter_device(const char *call, nvml_device device) {
    nvml_result error = enter(call);
    if (error)
        return error;
    for (unsigned i = 0; i < device_count; i++)
        if (device == &devices[i] || (device >= instances[i] && device < instances[i] + INSTANCES_MAX))
            return script_value(device, "lost") ? NVML_GPU_IS_LOST : NVML_OK;
    return breach(NVML_INVALID_ARGUMENT, "%s with an invalid handle", call);
}

static nvml_result give_text(const char *text, char *out, unsigned size) {
    if (size <= strlen(text))
        return breach(NVML_INSUFFICIENT_SIZE, "%u bytes are too few for '%s'", size, text);
    /* All of the buffer, so that a size that is too large shows. */
    memset(out, 0, size);
    memcpy(out, text, strlen(text) + 1);
    return NVML_OK;
}

static nvml_result give_handle(nvml_device device, nvml_device *out) {
    if (script_value(device, "lost"))
        return NVML_GPU_IS_LOST;
    *out = device;
    return NVML_OK;
}

nvml_result standin_nvmlInit(void) {
    nvml_result error = fault_at(THIS_CALL).error;
    if (error)
        return error;
    struct machine_gpu gpus[MACHINE_GPUS_MAX];
    device_count = (unsigned)machine_list(gpus);
    for (unsigned i = 0; i < device_count; i++) {
        devices[i].gpu = gpus[device_count - 1 - i];
        for (int k = 0; k < devices[i].gpu.instances && k < INSTANCES_MAX; k++) {
            instances[i][k] = (struct nvmlDevice_st){.gpu = devices[i].gpu, .parent = &devices[i]};
            instances[i][k].gpu.instance = k + 1;
        }
    }
    return device_count > 0 ? NVML_OK : NVML_DRIVER_NOT_LOADED;
}

const char *standin_nvmlErrorString(nvml_result result) {
    return result == NVML_GPU_IS_LOST ? "GPU is lost" : "Unknown Error";
}

nvml_result standin_nvmlDeviceGetCount(unsigned *count) {
    nvml_result error = enter(THIS_CALL);
    if (!error)
        *count = device_count;
    return error;
}

nvml_result standin_nvmlDeviceGetHandleByIndex(unsigned index, nvml_device *device) {
    nvml_result error = enter(THIS_CALL);
    if (error)
        return error;
    if (index >= device_count)
        return breach(NVML_INVALID_ARGUMENT, "NVML has no GPU %u", index);
    return give_handle(&devices[index], device);
}

nvml_result standin_nvmlDeviceGetHandleByUUID(const char *uuid, nvml_device *device) {
    nvml_result error = enter(THIS_CALL);
    for (unsigned i = 0; !error && i < device_count; i++) {
        for (int k = 0; k <= devices[i].gpu.instances && k <= INSTANCES_MAX; k++) {
            nvml_device candidate = k == 0 ? &devices[i] : &instances[i][k - 1];
            char text[TEXT_BYTES];
            machine_uuid(&candidate->gpu, text, sizeof text);
            if (strcmp(text, uuid) == 0)
                return give_handle(candidate, device);
        }
    }
    return error ? error : NVML_NOT_FOUND;
}

static nvml_result enter_instance(const char *call, nvml_device instance) {
    nvml_result error = enter_device(call, instance);
    return error || instance->parent ? error : breach(NVML_INVALID_ARGUMENT, "%s on a whole GPU", call);
}

nvml_result standin_nvmlDeviceGetMigParent(nvml_device instance, nvml_device *parent) {
    nvml_result error = enter_instance(THIS_CALL, instance);
    if (!error)
        *parent = instance->parent;
    return error;
}

nvml_result standin_nvmlDeviceGetGpuInstanceId(nvml_device instance, unsigned *id) {
    nvml_result error = enter_instance(THIS_CALL, instance);
    if (!error)
        *id = (unsigned)instance->gpu.instance;
    return error;
}

nvml_result standin_nvmlSystemGetDriverVersion(char *version, unsigned size) {
    nvml_result error = enter(THIS_CALL);
    return error ? error : give_text("580.65.06", version, size);
}

nvml_result standin_nvmlDeviceGetUUID(nvml_device device, char *uuid, unsigned size) {
    nvml_result error = enter_device(THIS_CALL, device);
    if (error)
        return error;
    char text[TEXT_BYTES];
    machine_uuid(&device->gpu, text, sizeof text);
    return give_text(text, uuid, size);
}

nvml_result standin_nvmlDeviceGetName(nvml_device device, char *name, unsigned size) {
    nvml_result error = enter_device(THIS_CALL, device);
    if (error)
        return error;
    char text[TEXT_BYTES];
    machine_name(&device->gpu, text, sizeof text);
    return give_text(text, name, size);
}

nvml_result standin_nvmlDeviceGetPciInfo(nvml_device device, nvml_pci *pci) {
    nvml_result error = enter_device(THIS_CALL, device);
    if (error)
        return error;
    *pci = (nvml_pci){.bus = machine_bus(&device->gpu)};
    snprintf(pci->short_address, sizeof pci->short_address, "0000:%02X:00.0", (unsigned char)pci->bus);
    snprintf(pci->address, sizeof pci->address, "00000000:%02X:00.0", pci->bus);
    return NVML_OK;
}

nvml_result standin_nvmlDeviceGetMigMode(nvml_device device, unsigned *current, unsigned *pending) {
    nvml_result error = enter_device(THIS_CALL, device);
    if (error)
        return error;
    if (device->gpu.capability < AMPERE)
        return NVML_NOT_SUPPORTED;
    *current = *pending = device->gpu.instances > 0;
    return NVML_OK;
}
