/* The stand-in driver's exports, devices and contexts. Its reading of CUDA_VISIBLE_DEVICES shares no code
 * with gpurun's, so that tests can hold one against the other. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/standins/driver.h"

#define TEXT_BYTES 96

CUDA_FUNCTIONS(STANDIN_EXPORT)

EXPORTED const struct driver_services standin_driver_services = {
    .start_runtime = driver_start_runtime,
    .serves_script = driver_serves_script,
    .version = driver_version,
    .gpu = driver_gpu,
    .current_gpu = driver_current_gpu,
    .use_gpu = driver_use_gpu,
    .lock = driver_lock,
    .unlock = driver_unlock,
    .allocate = standin_cuMemAlloc,
    .release = standin_cuMemFree,
    .bytes = memory_bytes,
    .create_stream = standin_cuStreamCreate,
    .enqueue = stream_enqueue,
    .wait_until = stream_wait_until,
    .drain = stream_drain,
    .synchronize = stream_synchronize,
    .is_idle = stream_is_idle,
    .is_capturing = stream_is_capturing,
    .join_capture = stream_join_capture,
    .end_capture = stream_end_capture,
    .capture_mode = stream_capture_mode,
};

#define OLD_ABI(name)                                                                                        \
    EXPORTED void name(void);                                                                                \
    void name(void) {                                                                                        \
        fatal_breach(#name " is an old ABI; ask for " #name "_v2");                                          \
    }
OLD_ABI(cuDeviceGetUuid)
OLD_ABI(cuDevicePrimaryCtxRelease)
OLD_ABI(cuMemAlloc)
OLD_ABI(cuMemFree)
OLD_ABI(cuMemcpyDtoH)
OLD_ABI(cuMemcpyHtoD)
OLD_ABI(cuMemsetD8)
OLD_ABI(cuStreamDestroy)

/* One for each visible device. */
struct CUctx_st {
    struct machine_gpu gpu;
    unsigned holders;
    cuda_result poison;
};

static struct CUctx_st contexts[MACHINE_GPUS_MAX];
static int visible_count;
static pid_t initialised_in;
static bool serves_script;
static _Thread_local cuda_context current;

static int fastest_first(const void *a, const void *b) {
    const struct machine_gpu *left = a;
    const struct machine_gpu *right = b;
    return left->capability != right->capability ? right->capability - left->capability
                                                 : left->slot - right->slot;
}

static bool match_uuid(const char *prefix, const struct machine_gpu *gpus, int count,
                       struct machine_gpu *ret) {
    int matches = 0;
    for (int i = 0; i < count; i++) {
        for (struct machine_gpu gpu = gpus[i]; gpu.instance <= gpu.instances; gpu.instance++) {
            char uuid[TEXT_BYTES];
            machine_uuid(&gpu, uuid, sizeof uuid);
            if (strncmp(uuid, prefix, strlen(prefix)) == 0 && matches++ == 0)
                *ret = gpu;
        }
    }
    return matches == 1;
}

static bool match_index(const char *entry, const struct machine_gpu *gpus, int count,
                        struct machine_gpu *ret) {
    char *end = NULL;
    long index = strtol(entry, &end, 10);
    if (end == entry || index < 0 || index >= count)
        return false;
    *ret = gpus[index];
    return true;
}

static cuda_result show_masked(const char *mask, const struct machine_gpu *gpus, int count) {
    mask += strspn(mask, " ");
    bool by_uuid = *mask == 'G' || *mask == 'M';
    while (*mask && visible_count < MACHINE_GPUS_MAX) {
        char entry[TEXT_BYTES] = "";
        mask += strspn(mask, " ");
        size_t size = strcspn(mask, ", ");
        memcpy(entry, mask, size < sizeof entry ? size : sizeof entry - 1);
        mask += strcspn(mask, ",");
        mask += *mask == ',';
        struct machine_gpu gpu = {0};
        if (!*entry || !(by_uuid ? match_uuid : match_index)(entry, gpus, count, &gpu))
            break;
        for (int i = 0; i < visible_count; i++)
            if (contexts[i].gpu.slot == gpu.slot && contexts[i].gpu.instance == gpu.instance)
                return DRIVER_INVALID_DEVICE;
        contexts[visible_count++].gpu = gpu;
    }
    return DRIVER_OK;
}

/* A process that can see a MIG instance sees nothing else. */
static void keep_first_instance(void) {
    for (int i = 0; i < visible_count; i++) {
        if (contexts[i].gpu.instances > 0) {
            contexts[0].gpu = contexts[i].gpu;
            contexts[0].gpu.instance += contexts[0].gpu.instance == 0;
            visible_count = 1;
        }
    }
}

static cuda_result enumerate(void) {
    struct machine_gpu gpus[MACHINE_GPUS_MAX];
    int count = machine_list(gpus);
    const char *order = getenv("CUDA_DEVICE_ORDER");
    if (!order || strcmp(order, "PCI_BUS_ID") != 0)
        qsort(gpus, (size_t)count, sizeof gpus[0], fastest_first);
    visible_count = 0;
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    if (mask && show_masked(mask, gpus, count) != DRIVER_OK)
        return DRIVER_INVALID_DEVICE;
    for (; !mask && visible_count < count; visible_count++)
        contexts[visible_count].gpu = gpus[visible_count];
    keep_first_instance();
    return visible_count > 0 ? DRIVER_OK : DRIVER_NO_DEVICE;
}

static cuda_result check_initialised(const char *call) {
    if (initialised_in == getpid())
        return DRIVER_OK;
    return breach(DRIVER_NOT_INITIALIZED, "%s %s", call, initialised_in ? "after a fork" : "before cuInit");
}

static cuda_result enter_process(const char *call) {
    cuda_result error = fault_at(call).error;
    return error ? error : check_initialised(call);
}

static cuda_result enter_device(const char *call, cuda_device device) {
    cuda_result error = enter_process(call);
    if (!error && (device < 0 || device >= visible_count))
        return breach(DRIVER_INVALID_DEVICE, "%s of device %d, with %d visible", call, device, visible_count);
    return error;
}

cuda_result driver_start_runtime(void) {
    cuda_result error = standin_cuInit(0);
    if (!error) {
        serves_script = true;
        stream_start_device();
    }
    return error;
}

bool driver_serves_script(void) {
    return serves_script;
}

const struct machine_gpu *driver_gpu(int ordinal) {
    return ordinal >= 0 && ordinal < visible_count ? &contexts[ordinal].gpu : NULL;
}

void driver_use_gpu(int ordinal) {
    current = &contexts[ordinal];
    current->holders = 1;
}

bool driver_has_context(cuda_device device) {
    return driver_gpu(device) && contexts[device].holders > 0;
}

cuda_context driver_current_context(void) {
    if (!current && serves_script)
        driver_use_gpu(0);
    return current;
}

const struct machine_gpu *driver_current_gpu(void) {
    return initialised_in == getpid() && driver_current_context() && current->holders > 0 ? &current->gpu
                                                                                          : NULL;
}

cuda_result driver_enter(const char *call, struct fault *ret) {
    *ret = fault_at(call);
    cuda_result error = ret->error ? ret->error : check_initialised(call);
    if (error)
        return error;
    return driver_current_gpu() ? current->poison
                                : breach(DRIVER_INVALID_CONTEXT, "%s without a context", call);
}

void driver_poison(cuda_result error) {
    driver_current_context()->poison = error;
}

int driver_version(void) {
    return (int)fault_setting("driver_version", 13000);
}

cuda_result standin_cuInit(unsigned flags) {
    cuda_result error = fault_at(THIS_CALL).error;
    if (error)
        return error;
    if (flags != 0)
        return breach(DRIVER_INVALID_VALUE, "cuInit with flags");
    if (initialised_in)
        return check_initialised(THIS_CALL);
    error = enumerate();
    if (!error)
        initialised_in = getpid();
    return error;
}

cuda_result standin_cuDriverGetVersion(int *version) {
    cuda_result error = fault_at(THIS_CALL).error;
    if (!error)
        *version = driver_version();
    return error;
}

cuda_result standin_cuGetErrorName(cuda_result error, const char **name) {
    cuda_result own_error = fault_at(THIS_CALL).error;
    if (own_error)
        return own_error;
#define NAME_IF_KNOWN(known, value, meaning) error == (value) ? "CUDA_ERROR_" #known:
    *name = CUDA_ERRORS(NAME_IF_KNOWN) error == 719 ? "CUDA_ERROR_LAUNCH_FAILED" : NULL;
    return *name ? DRIVER_OK : DRIVER_INVALID_VALUE;
}

cuda_result standin_cuDeviceGetCount(int *count) {
    /* No breach, since this is how the guard asks whether CUDA has started. */
    if (!initialised_in)
        return DRIVER_NOT_INITIALIZED;
    cuda_result error = enter_process(THIS_CALL);
    if (!error)
        *count = visible_count;
    return error;
}

cuda_result standin_cuDeviceGet(cuda_device *device, int ordinal) {
    cuda_result error = enter_device(THIS_CALL, ordinal);
    if (!error)
        *device = ordinal;
    return error;
}

cuda_result standin_cuDeviceGetName(char *name, int size, cuda_device device) {
    cuda_result error = enter_device(THIS_CALL, device);
    if (!error)
        machine_name(&contexts[device].gpu, name, (size_t)size);
    return error;
}

cuda_result standin_cuDeviceGetUuid(cuda_uuid *uuid, cuda_device device) {
    cuda_result error = enter_device(THIS_CALL, device);
    if (!error)
        machine_uuid_bytes(&contexts[device].gpu, uuid->bytes);
    return error;
}

cuda_result standin_cuDeviceGetPCIBusId(char *address, int size, cuda_device device) {
    cuda_result error = enter_device(THIS_CALL, device);
    if (!error)
        snprintf(address, (size_t)size, "0000:%02X:00.0", machine_bus(&contexts[device].gpu));
    return error;
}

cuda_result standin_cuDeviceGetAttribute(int *value, unsigned attribute, cuda_device device) {
    cuda_result error = enter_device(THIS_CALL, device);
    if (error)
        return error;
    if (attribute != DRIVER_ATTRIBUTE_CAPABILITY_MAJOR && attribute != DRIVER_ATTRIBUTE_CAPABILITY_MINOR)
        return breach(DRIVER_INVALID_VALUE, "the stand-in does not know attribute %u", attribute);
    int capability = contexts[device].gpu.capability;
    *value = attribute == DRIVER_ATTRIBUTE_CAPABILITY_MAJOR ? capability / 10 : capability % 10;
    return DRIVER_OK;
}

cuda_result standin_cuDevicePrimaryCtxRetain(cuda_context *context, cuda_device device) {
    cuda_result error = enter_device(THIS_CALL, device);
    if (error)
        return error;
    contexts[device].holders++;
    *context = &contexts[device];
    return DRIVER_OK;
}

cuda_result standin_cuDevicePrimaryCtxRelease(cuda_device device) {
    cuda_result error = enter_device(THIS_CALL, device);
    if (error)
        return error;
    if (contexts[device].holders == 0)
        return breach(DRIVER_INVALID_CONTEXT, "releasing a context that is not retained");
    contexts[device].holders--;
    return DRIVER_OK;
}

cuda_result standin_cuCtxSetCurrent(cuda_context context) {
    cuda_result error = enter_process(THIS_CALL);
    if (error)
        return error;
    bool known = !context;
    for (int i = 0; i < visible_count; i++)
        known = known || context == &contexts[i];
    if (!known)
        fatal_breach("cuCtxSetCurrent with an invalid context");
    current = context;
    return DRIVER_OK;
}
