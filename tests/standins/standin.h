/* What the stand-in libraries share: the made-up machine, injected faults and the record of
 * breaches. README.md describes the environment variables. */
#pragma once

#include <stdbool.h>

#include "common/memory.h"

#define EXPORTED __attribute__((visibility("default")))

/* The function for a row of an API list (common/gpu/library.h) is standin_MEMBER. */
/* NOLINTBEGIN(bugprone-macro-parentheses): these arguments form declarators. */
#define STANDIN_DECLARE(need, result, member, symbol, parameters) result standin_##member parameters;
/* An indirect function, so that dlsym can find nothing for one rank. */
#define STANDIN_EXPORT(need, result, member, symbol, parameters)                                             \
    __attribute__((used)) static __typeof__(&standin_##member) resolve_##member(void) {                      \
        return fault_is_absent(#member) ? NULL : standin_##member;                                           \
    }                                                                                                        \
    EXPORTED result symbol parameters __attribute__((ifunc("resolve_" #member)));
/* NOLINTEND(bugprone-macro-parentheses) */
/* A function that torch links, and that fails with `error` if it is ever called. */
#define NOT_MODELLED(symbol, error)                                                                          \
    EXPORTED unsigned symbol(void);                                                                          \
    unsigned symbol(void) {                                                                                  \
        return breach(error, "the stand-in does not model " #symbol);                                        \
    }
/* The name of the API call, inside its standin_ function. */
#define THIS_CALL (&__func__[sizeof "standin_" - 1])

#define MACHINE_GPUS_MAX 64
#define MACHINE_GPU_BYTES ((size_t)80 << 30)

struct machine_gpu {
    int slot; /* Its place on the PCI bus. */
    int capability;
    int instances; /* 0 unless it is split by MIG. */
    int instance;  /* Which of them this is, from 1; 0 for the whole GPU. */
};

/* In PCI order. Returns the count. */
int machine_list(struct machine_gpu *gpus);
void machine_uuid_bytes(const struct machine_gpu *gpu, char bytes[16]);
void machine_uuid(const struct machine_gpu *gpu, char *out, size_t size);
void machine_name(const struct machine_gpu *gpu, char *out, size_t size);
unsigned machine_bus(const struct machine_gpu *gpu);

/* What a call must do wrong. Hangs and crashes never return from fault_at. */
struct fault {
    unsigned error;      /* Return it at once. */
    unsigned late_error; /* Accept the work, and fail it later. */
    bool stall;          /* Accept the work, and never finish it. */
    bool flip;
    size_t flip_offset;
};

/* Counts and logs the call. */
struct fault fault_at(const char *call);
bool fault_is_absent(const char *call);
long fault_setting(const char *name, long fallback);
void fault_flip(const struct fault *fault, void *bytes, size_t size);

/* For misuse that the real library answers with an error. Returns `result`. */
unsigned breach(unsigned result, const char *format, ...) PRINTF_LIKE(2, 3);
/* For misuse after which the real library may crash, hang or corrupt data. */
__attribute__((noreturn)) void fatal_breach(const char *format, ...) PRINTF_LIKE(1, 2);
