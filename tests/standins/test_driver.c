/* The stand-in driver and NVML reject what the real ones reject, and gpurun's loaders cope with both. */
#include "tests/unit/unit.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "common/gpu/nvml_library.h"
#include "common/layout/table.h"
#include "kernels/compare.h"
#include "tests/standins/trial.h"

#define TENSORS 300

static void ask_before_init(UNUSED int rank) {
    cuda_device device = 0;
    CHECK(cuda.cuDeviceGet(&device, 0) == DRIVER_NOT_INITIALIZED);
}

static void init_after_fork(UNUSED int rank) {
    trial_open_device(0);
    if (fork() == 0)
        _exit(cuda.cuInit(0) != DRIVER_NOT_INITIALIZED);
    int status = -1;
    CHECK(wait(&status) > 0 && status == 0);
}

static void *allocate_without_context(UNUSED void *argument) {
    cuda_pointer pointer = 0;
    CHECK(cuda.cuMemAlloc(&pointer, 8) == DRIVER_INVALID_CONTEXT);
    return NULL;
}

static void allocate_in_another_thread(UNUSED int rank) {
    trial_open_device(0);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, allocate_without_context, NULL) == 0 &&
          pthread_join(thread, NULL) == 0);
}

static void call_old_abi(UNUSED int rank) {
    ((void (*)(void))dlsym(dlopen(CUDA_LIBRARY, RTLD_NOW), "cuMemAlloc"))();
}

TEST(test_the_driver_needs_init_a_context_and_the_new_abi) {
    trial_run((struct trial){.body = ask_before_init, .breach = "before cuInit"});
    trial_run((struct trial){.body = init_after_fork, .breach = "after a fork"});
    trial_run((struct trial){.body = allocate_in_another_thread, .breach = "without a context"});
    trial_run((struct trial){.body = call_old_abi, .breach = "old ABI", .signal = SIGABRT});
}

static void read_device_address(UNUSED int rank) {
    trial_open_device(0);
    CHECK(*(volatile char *)nccl_buffer(trial_upload("x", 1)) == 'x');
}

static void copy_out_of_bounds(UNUSED int rank) {
    trial_open_device(0);
    char bytes[8] = "";
    cuda_pointer pointer = trial_upload(bytes, 7);
    CHECK(cuda.cuMemcpyDtoH(bytes, pointer + 1, 6) == DRIVER_OK);
    CHECK(cuda.cuMemcpyDtoH(bytes, pointer + 1, 7) == DRIVER_INVALID_VALUE);
    CHECK(cuda.cuMemFree(pointer) == DRIVER_OK &&
          cuda.cuMemcpyHtoD(pointer, bytes, 1) == DRIVER_INVALID_VALUE);
    CHECK(cuda.cuMemAlloc(&pointer, 0) == DRIVER_INVALID_VALUE);
}

TEST(test_device_memory_is_apart_and_bounded) {
    trial_run((struct trial){.body = read_device_address, .signal = SIGSEGV});
    trial_run((struct trial){.body = copy_out_of_bounds, .breach = "outside device memory"});
}

/* Compares two tables of nameless scalars, whose last ones differ in dtype. */
static cuda_pointer launch_comparison(cuda_stream stream, unsigned blocks, size_t result_count) {
    struct {
        struct table_header header;
        struct table_record records[TENSORS];
    } table = {.header = {TABLE_MAGIC, TABLE_FORMAT, TENSORS, sizeof table}};
    cuda_pointer own = trial_upload(&table, sizeof table);
    table.records[TENSORS - 1].dtype = 1;
    cuda_pointer reference = trial_upload(&table, sizeof table);
    cuda_pointer results = 0;
    cuda_module module = NULL;
    cuda_function kernel = NULL;
    CHECK(cuda.cuMemAlloc(&results, result_count * sizeof(unsigned)) == DRIVER_OK);
    CHECK(cuda.cuModuleLoadDataEx(&module, compare_ptx, 0, NULL, NULL) == DRIVER_OK);
    CHECK(cuda.cuModuleGetFunction(&kernel, module, COMPARE_KERNEL_NAME) == DRIVER_OK);
    void *parameters[] = {&own, &reference, &results, &table.header.count};
    CHECK(cuda.cuLaunchKernel(kernel, blocks, 1, 1, COMPARE_BLOCK_THREADS, 1, 1, 0, stream, parameters,
                              NULL) == DRIVER_OK);
    return results;
}

static void read_before_and_after_the_wait(UNUSED int rank) {
    trial_open_device(0);
    cuda_stream stream = NULL;
    CHECK(cuda.cuStreamCreate(&stream, DRIVER_STREAM_NON_BLOCKING) == DRIVER_OK);
    cuda_pointer pointer = launch_comparison(stream, compare_block_count(TENSORS), TENSORS);
    unsigned results[TENSORS];
    CHECK(cuda.cuMemcpyDtoH(results, pointer, sizeof results) == DRIVER_OK && results[0] == 0xcdcdcdcd);
    CHECK(cuda.cuStreamQuery(stream) == DRIVER_NOT_READY && trial_wait(stream) == DRIVER_OK);
    CHECK(cuda.cuMemcpyDtoH(results, pointer, sizeof results) == DRIVER_OK);
    CHECK(results[0] == 0 && results[TENSORS - 2] == 0 && results[TENSORS - 1] == DIFFERENCE_DTYPE);
}

static void launch_too_few_threads(UNUSED int rank) {
    unsigned results[TENSORS];
    CHECK(cuda.cuMemcpyDtoH(results, launch_comparison(trial_open_device(0), 1, TENSORS), sizeof results) ==
          DRIVER_OK);
    CHECK(results[COMPARE_BLOCK_THREADS - 1] == 0 && results[COMPARE_BLOCK_THREADS] == 0xcdcdcdcd);
}

static void overrun_the_results(UNUSED int rank) {
    cuda_stream stream = trial_open_device(0);
    launch_comparison(stream, compare_block_count(TENSORS), TENSORS - 2);
    trial_wait(stream);
}

static void fail_on_the_device(UNUSED int rank) {
    cuda_stream stream = trial_open_device(0);
    cuda_pointer results = launch_comparison(stream, 1, TENSORS);
    CHECK(trial_wait(stream) == DRIVER_ECC_UNCORRECTABLE &&
          cuda.cuMemFree(results) == DRIVER_ECC_UNCORRECTABLE);
}

TEST(test_a_launch_runs_the_real_kernel_over_its_grid_at_the_wait) {
    trial_run((struct trial){.body = read_before_and_after_the_wait});
    trial_run((struct trial){.body = launch_too_few_threads});
    trial_run(
        (struct trial){.body = overrun_the_results, .breach = "left its device memory", .signal = SIGABRT});
    trial_run((struct trial){.body = fail_on_the_device, .faults = "0:cuLaunchKernel=late214"});
}

static void load_bad_modules(UNUSED int rank) {
    trial_open_device(0);
    char log[128] = "";
    unsigned options[] = {DRIVER_JIT_ERROR_LOG_BUFFER, DRIVER_JIT_ERROR_LOG_BYTES};
    void *values[] = {log, nccl_buffer(sizeof log)};
    cuda_module module = NULL;
    cuda_function kernel = NULL;
#define LOAD(version, target, entry)                                                                         \
    cuda.cuModuleLoadDataEx(                                                                                 \
        &module, "\n.version " version "\n.target " target "\n.address_size 64\n.entry " entry "{}", 2,      \
        options, values)
    CHECK(LOAD("9.0", "sm_50", "other()") == DRIVER_UNSUPPORTED_PTX_VERSION && strstr(log, ".version 9.0"));
    CHECK(LOAD("8.0", "sm_100", "other()") == DRIVER_INVALID_PTX);
    CHECK(LOAD("8.0", "sm_50", "gpurun_compare(.param .u64 a)") == DRIVER_INVALID_PTX);
    CHECK(LOAD("8.0", "sm_50", "other()") == DRIVER_OK);
    CHECK(cuda.cuModuleGetFunction(&kernel, module, COMPARE_KERNEL_NAME) == DRIVER_NOT_FOUND);
}

TEST(test_ptx_is_checked) {
    trial_run(
        (struct trial){.body = load_bad_modules, .faults = "*:driver_version=12040", .breach = "parameters"});
}

static void meet_own_faults(int rank) {
    CHECK((cuda.cuGetErrorName == NULL) == (rank == 0));
    CHECK(strcmp(cuda_explain(&cuda, 719).text,
                 rank == 0 ? "CUDA error 719" : "CUDA_ERROR_LAUNCH_FAILED (719)") == 0);
    CHECK(cuda.cuInit(0) == DRIVER_OK);
    CHECK(cuda.cuInit(0) == (rank == 1 ? DRIVER_SYSTEM_DRIVER_MISMATCH : DRIVER_OK));
    struct nvml nvml;
    struct failure failure;
    CHECK(nvml_load(&nvml, &failure) == (rank == 2 ? -1 : 0));
    CHECK(rank != 2 ||
          (strstr(failure.text, "no function nvmlInit_v2") && !library_is_absent(NVML_LIBRARY, &failure)));
    CHECK(nccl_load("./libabsent.so", &nccl, &failure) < 0 && library_is_absent("./libabsent.so", &failure));
}

static void open_first_device(UNUSED int rank) {
    trial_open_device(0);
}

TEST(test_faults_reach_only_their_rank) {
    trial_run((struct trial){.body = meet_own_faults,
                             .ranks = 3,
                             .faults = "0:cuGetErrorName=absent 1:cuInit#2=803 2:nvmlInit=absent"});
    trial_run(
        (struct trial){.body = open_first_device, .faults = "*:cuCtxSetCurrent=crash", .signal = SIGSEGV});
}

static void misuse_nvml(UNUSED int rank) {
    struct nvml nvml;
    struct failure failure;
    unsigned count = 0;
    nvml_device device = NULL;
    nvml_pci pci;
    char uuid[8];
    setenv("CUDA_VISIBLE_DEVICES", "0", true);
    CHECK(nvml_load(&nvml, &failure) == 0 && nvml.nvmlDeviceGetCount(&count) == NVML_UNINITIALIZED);
    CHECK(nvml.nvmlInit() == NVML_OK && nvml.nvmlDeviceGetCount(&count) == NVML_OK && count == 2);
    CHECK(nvml.nvmlDeviceGetHandleByIndex(2, &device) == NVML_INVALID_ARGUMENT);
    CHECK(nvml.nvmlDeviceGetHandleByIndex(0, &device) == NVML_OK);
    CHECK(nvml.nvmlDeviceGetPciInfo(device, &pci) == NVML_OK && strcmp(pci.address, "00000000:A1:00.0") == 0);
    CHECK(nvml.nvmlDeviceGetUUID(device, uuid, sizeof uuid) == NVML_INSUFFICIENT_SIZE);
    CHECK(nvml.nvmlDeviceGetMigMode(device, &count, &count) == NVML_NOT_SUPPORTED);
}

TEST(test_nvml_needs_init_and_ignores_the_mask) {
    trial_run((struct trial){.body = misuse_nvml, .gpus = "70,70", .breach = "before nvmlInit"});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_driver_needs_init_a_context_and_the_new_abi),
        cmocka_unit_test(test_device_memory_is_apart_and_bounded),
        cmocka_unit_test(test_a_launch_runs_the_real_kernel_over_its_grid_at_the_wait),
        cmocka_unit_test(test_ptx_is_checked),
        cmocka_unit_test(test_faults_reach_only_their_rank),
        cmocka_unit_test(test_nvml_needs_init_and_ignores_the_mask),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
