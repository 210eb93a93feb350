#include "common/gpu/holders.h"

#include <pwd.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/process_stat.h"
#include "common/text.h"

#define FIRST_ROOM 64
#define ROOM_MAX 65536
#define LINEAGE_MAX 64

static int compare_sizes(const void *a, const void *b) {
    const nvml_process *left = a, *right = b;
    if (left->bytes != right->bytes)
        return left->bytes > right->bytes ? -1 : 1;
    return (left->pid > right->pid) - (left->pid < right->pid);
}

static json_t *processes_to_json(nvml_process *processes, unsigned count) {
    qsort(processes, count, sizeof *processes, compare_sizes);
    json_t *list = json_array();
    for (unsigned i = 0; i < count; i++) {
        json_t *process = json_pack("{sI}", "pid", (json_int_t)processes[i].pid);
        if (processes[i].bytes <= INT64_MAX)
            json_object_set_new(process, "bytes", json_integer((json_int_t)processes[i].bytes));
        json_array_append_new(list, process);
    }
    return list;
}

struct process_list {
    nvml_process *items;
    unsigned count;
};

/* Processes outside a container may all be listed with pid 0. */
static void add_unless_listed(struct process_list *list, const nvml_process *process) {
    for (unsigned i = 0; i < list->count && process->pid != 0; i++)
        if (list->items[i].pid == process->pid)
            return;
    list->items = must_resize(list->items, list->count + 1, sizeof *list->items);
    list->items[list->count++] = *process;
}

static nvml_result add_processes(nvml_result (*ask)(nvml_device, unsigned *, nvml_process *),
                                 nvml_device device, struct process_list *list) {
    nvml_result result = ask ? NVML_INSUFFICIENT_SIZE : NVML_NOT_SUPPORTED;
    /* The list can grow between two calls, so the size that NVML asks for is not enough. */
    for (unsigned room = FIRST_ROOM; result == NVML_INSUFFICIENT_SIZE && room <= ROOM_MAX; room *= 4) {
        AUTO_FREE nvml_process *processes = must_alloc(room, sizeof *processes);
        unsigned count = room;
        result = ask(device, &count, processes);
        for (unsigned i = 0; result == NVML_OK && i < count && i < room; i++)
            add_unless_listed(list, &processes[i]);
    }
    return result;
}

nvml_result holders_read_processes(const struct nvml *nvml, nvml_device device, json_t *gpu) {
    struct process_list list = {.items = must_alloc(1, sizeof *list.items)};
    nvml_result result = add_processes(nvml->nvmlDeviceGetProcesses, device, &list);
    if (result == NVML_OK) {
        add_processes(nvml->nvmlDeviceGetMpsProcesses, device, &list);
        json_object_set_new(gpu, "processes", processes_to_json(list.items, list.count));
    }
    free(list.items);
    return result;
}

nvml_result holders_read_memory(const struct nvml *nvml, nvml_device device, json_t *gpu) {
    nvml_memory memory;
    nvml_result result = nvml->nvmlDeviceGetMemoryInfo(device, &memory);
    if (result == NVML_OK) {
        json_object_set_new(gpu, "total_bytes", json_integer((json_int_t)memory.total));
        json_object_set_new(gpu, "used_bytes", json_integer((json_int_t)memory.used));
    }
    return result == NVML_NOT_SUPPORTED ? NVML_OK : result;
}

static json_t *read_user(long pid) {
    AUTO_FREE char *path = format_alloc("/proc/%ld", pid);
    struct stat status;
    if (stat(path, &status) < 0)
        return json_null();
    const struct passwd *user = getpwuid(status.st_uid);
    AUTO_FREE char *number = format_alloc("%u", (unsigned)status.st_uid);
    return json_from_text(user ? user->pw_name : number);
}

static void identify(json_t *process) {
    long pid = (long)json_get_integer(process, "pid", 0);
    AUTO_FREE char *name = NULL;
    if (process_read_parent(pid, &name) < 0)
        return;
    json_t *lineage = json_array();
    for (long next = pid; next > 0 && json_array_size(lineage) < LINEAGE_MAX;
         next = process_read_parent(next, NULL))
        json_array_append_new(lineage, json_integer(next));
    json_object_set_new(process, "name", json_from_text(name));
    json_object_set_new(process, "user", read_user(pid));
    json_object_set_new(process, "lineage", lineage);
}

void holders_identify(json_t *gpu) {
    const json_t *processes = json_object_get(gpu, "processes");
    for (size_t i = 0; i < json_array_size(processes); i++)
        identify(json_array_get(processes, i));
}

bool holder_is_mps_server(const json_t *process) {
    return text_starts_with(json_get_text(process, "name", ""), "nvidia-cuda-mps");
}
