/* Who holds a GPU's memory. */
#pragma once

#include "common/gpu/nvml_library.h"
#include "common/json.h"

/* Sets "total_bytes" and "used_bytes" in `gpu`. It is no error if the GPU shares the host's memory, and has
 * neither. */
nvml_result holders_read_memory(const struct nvml *nvml, nvml_device device, json_t *gpu);
/* Sets "processes", with the clients of MPS among them. Each has "pid" and perhaps "bytes"; the largest comes
 * first. This takes milliseconds, under a lock that the GPU's users need too. */
nvml_result holders_read_processes(const struct nvml *nvml, nvml_device device, json_t *gpu);
/* Adds "name", "user" and "lineage" (its pid, its parent's, and so on) to each of the GPU's processes that
 * /proc shows. In a container, NVML may list pids of the host. Looking up a user can block. */
void holders_identify(json_t *gpu);
/* Whether an identified process is the server of MPS, which only runs the work of others. */
bool holder_is_mps_server(const json_t *process);
