/* What the files of the NVML stand-in share. */
#pragma once

#include "common/gpu/nvml_library.h"
#include "tests/standins/standin.h"

#define AMPERE 80

NVML_FUNCTIONS(STANDIN_DECLARE)

struct nvmlDevice_st {
    struct machine_gpu gpu;
    nvml_device parent; /* Of a MIG instance. */
};

/* Each returns the error that the call must give, or NVML_OK. */
nvml_result enter(const char *call);
nvml_result enter_device(const char *call, nvml_device device);

/* A line of the file `script`: "SLOT WORD VALUE [SECOND]". */
struct script_line {
    unsigned long long value;
    unsigned long long second; /* A size in MiB, or a MIG instance. */
};

/* Finds the next line with this word for the device, from the byte `*offset` on, and moves past it. */
bool script_next(nvml_device device, const char *word, long *offset, struct script_line *ret);
/* The value of the last such line, or 0. */
unsigned long long script_value(nvml_device device, const char *word);
