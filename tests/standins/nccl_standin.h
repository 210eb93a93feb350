/* Between the parts of the stand-in for libnccl.so.2.
 *
 * The ranks share an anonymous file, which the id's maker creates and the others open through /proc. It
 * starts with the board, and has room further on for what each rank sends. Each rank holds a lock on one
 * of its bytes, so that its death shows. */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "common/gpu/nccl_library.h"
#include "tests/standins/driver_services.h"

#define RANKS_MAX 512
/* The shared file is sparse, so these cost nothing. */
#define PLACE_BYTES ((off_t)1 << 32)
#define FIRST_COLLECTIVE_PLACE PLACE_BYTES
#define FIRST_TRANSFER_PLACE (FIRST_COLLECTIVE_PLACE + 2 * RANKS_MAX * PLACE_BYTES)

NCCL_FUNCTIONS(STANDIN_DECLARE)

/* What only torch uses. */
enum {
    NCCL_PRODUCT = 1,
    NCCL_MIN = 3,
    NCCL_AVERAGE = 4,
};

EXPORTED nccl_result ncclCommInitRankConfig(nccl_comm *ret, int world_size, nccl_id id, int rank,
                                            void *config);
EXPORTED nccl_result ncclCommSplit(nccl_comm parent, int color, int key, nccl_comm *ret, void *config);
EXPORTED nccl_result ncclCommCount(nccl_comm comm, int *world_size);
EXPORTED nccl_result ncclCommUserRank(nccl_comm comm, int *rank);
EXPORTED nccl_result ncclCommRegister(nccl_comm comm, void *buffer, size_t size, void **handle);
EXPORTED nccl_result ncclCommDeregister(nccl_comm comm, void *handle);
EXPORTED nccl_result ncclCommFinalize(nccl_comm comm);
EXPORTED nccl_result ncclBcast(void *buffer, size_t count, unsigned type, int root, nccl_comm comm,
                               cuda_stream stream);
EXPORTED nccl_result ncclReduce(const void *from, void *to, size_t count, unsigned type, unsigned op,
                                int root, nccl_comm comm, cuda_stream stream);
EXPORTED nccl_result ncclReduceScatter(const void *from, void *to, size_t count, unsigned type, unsigned op,
                                       nccl_comm comm, cuda_stream stream);
EXPORTED nccl_result ncclGather(const void *from, void *to, size_t count, unsigned type, int root,
                                nccl_comm comm, cuda_stream stream);
EXPORTED nccl_result ncclAlltoAll(const void *from, void *to, size_t count, unsigned type, nccl_comm comm,
                                  cuda_stream stream);
EXPORTED nccl_result ncclSend(const void *from, size_t count, unsigned type, int peer, nccl_comm comm,
                              cuda_stream stream);
EXPORTED nccl_result ncclRecv(void *to, size_t count, unsigned type, int peer, nccl_comm comm,
                              cuda_stream stream);
EXPORTED nccl_result ncclGroupStart(void);
EXPORTED nccl_result ncclGroupEnd(void);

enum shape {
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SHAPE_COUNT,
};

/* What all ranks must agree on. */
struct operation {
    char call[24];
    size_t count;
    unsigned type;
    unsigned op;
    int root;
};

/* What a rank tells the others in ncclCommSplit. */
struct split_note {
    int color;
    int key;
    nccl_id id;
};

struct seat {
    atomic_bool taken;
    atomic_bool ready;
    int world_size;
    int version;
    struct machine_gpu gpu;
    char host[128];
    atomic_uint connected[SHAPE_COUNT];
    /* A rank is never more than one collective, or one note, ahead of another, so two places are enough. */
    atomic_uint posted;
    struct operation operations[2];
    atomic_uint noted;
    struct split_note notes[2];
};

/* One direction between two ranks. Each array has the sender's entry, and then the receiver's. */
struct channel {
    atomic_uint connected[2];
    atomic_uint issued[2];
    atomic_uint done[2];
    size_t size; /* Of the message that waits. */
};

struct board {
    unsigned long long nonce;
    struct seat seats[RANKS_MAX];
    struct channel channels[RANKS_MAX][RANKS_MAX]; /* By sender, then receiver. */
};

/* Never freed, so that a stale handle is recognised. */
struct ncclComm {
    nccl_comm next;
    const struct driver_services *driver;
    struct board *board; /* Only for holders of the driver's lock, since another thread may abort. */
    int fd;              /* -1 once it is destroyed or aborted. */
    int rank;
    int world_size;
    bool connected[SHAPE_COUNT];
    atomic_uint issued;    /* Collectives. */
    atomic_uint finished;  /* Collectives. */
    atomic_uint transfers; /* Sends and receives that are queued. */
    _Atomic(nccl_result) error;
};

int nccl_version(void);
/* Sets what ncclGetLastError tells, and returns `result`. */
nccl_result nccl_warn(nccl_result result, const char *format, ...) PRINTF_LIKE(2, 3);
/* Returns the call's injected error. An invalid communicator is fatal. */
nccl_result nccl_enter(const char *call, nccl_comm comm, struct fault *ret);
/* Whether that rank's counter on the board has reached the value. Sets comm->error if it died before. */
bool nccl_has_reached(nccl_comm comm, int rank, const atomic_uint *counter, unsigned value);
/* Blocks the host until the condition holds, or the communicator has failed or ended. */
nccl_result nccl_wait_until(nccl_comm comm, wait_condition *condition, void *subject);
/* Where a buffer really is. One outside device memory is fatal. */
void *nccl_device_bytes(const struct ncclComm *comm, const char *call, const void *buffer, size_t size);
void nccl_write(const struct ncclComm *comm, off_t place, const void *from, size_t size);
void nccl_read(const struct ncclComm *comm, off_t place, void *to, size_t size);

/* 0 for an unknown type. */
size_t reduce_type_size(unsigned type);
/* Folds `other` into `total`, rounding as the type does. An average is summed here. */
void reduce(unsigned type, unsigned op, void *total, const void *other, size_t count);
void reduce_to_average(unsigned type, void *total, size_t count, int ranks);
