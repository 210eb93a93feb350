/* The calls on communicators that only torch makes. A communicator blocks whatever its configuration says. */
#include "tests/standins/nccl_standin.h"

#define NO_COLOR (-1)

nccl_result ncclCommInitRankConfig(nccl_comm *ret, int world_size, nccl_id id, int rank,
                                   UNUSED void *config) {
    return standin_ncclCommInitRank(ret, world_size, id, rank);
}

struct exchange {
    nccl_comm comm;
    struct split_note own;
    struct split_note *all;
    unsigned number; /* From 1, once the own note is on the board. */
};

static bool all_have_noted(void *subject) {
    struct exchange *exchange = subject;
    nccl_comm comm = exchange->comm;
    struct seat *seats = comm->board->seats;
    if (exchange->number == 0) {
        exchange->number = seats[comm->rank].noted + 1;
        seats[comm->rank].notes[exchange->number % 2] = exchange->own;
        seats[comm->rank].noted = exchange->number;
    }
    for (int rank = 0; rank < comm->world_size; rank++) {
        if (!nccl_has_reached(comm, rank, &seats[rank].noted, exchange->number))
            return false;
        exchange->all[rank] = seats[rank].notes[exchange->number % 2];
    }
    return true;
}

static nccl_result exchange_notes(nccl_comm comm, const struct split_note *own, struct split_note *all) {
    return nccl_wait_until(comm, all_have_noted, &(struct exchange){.comm = comm, .own = *own, .all = all});
}

/* The ranks exchange their colors and keys, and then the ids that the first rank of each color has made. */
nccl_result ncclCommSplit(nccl_comm parent, int color, int key, nccl_comm *ret, UNUSED void *config) {
    struct fault fault;
    struct split_note own = {.color = color, .key = key};
    AUTO_FREE struct split_note *all = must_alloc(RANKS_MAX, sizeof *all);
    nccl_result error = nccl_enter(__func__, parent, &fault);
    if (error || (error = exchange_notes(parent, &own, all)))
        return error;
    int world_size = 0;
    int rank = 0;
    int maker = 0;
    for (int other = parent->world_size - 1; other >= 0; other--) {
        if (all[other].color == color) {
            world_size++;
            rank += all[other].key < key || (all[other].key == key && other < parent->rank);
            maker = other;
        }
    }
    *ret = NULL;
    if (color != NO_COLOR && maker == parent->rank && (error = standin_ncclGetUniqueId(&own.id)))
        return error;
    if ((error = exchange_notes(parent, &own, all)) || color == NO_COLOR)
        return error;
    return standin_ncclCommInitRank(ret, world_size, all[maker].id, rank);
}

nccl_result ncclCommCount(nccl_comm comm, int *world_size) {
    *world_size = comm->world_size;
    return NCCL_OK;
}

nccl_result ncclCommUserRank(nccl_comm comm, int *rank) {
    *rank = comm->rank;
    return NCCL_OK;
}

nccl_result ncclCommRegister(UNUSED nccl_comm comm, void *buffer, UNUSED size_t size, void **handle) {
    *handle = buffer;
    return NCCL_OK;
}

nccl_result ncclCommDeregister(UNUSED nccl_comm comm, UNUSED void *handle) {
    return NCCL_OK;
}

#define MISSING(symbol) NOT_MODELLED(symbol, NCCL_INVALID_USAGE)
MISSING(ncclAllGatherConfig)
MISSING(ncclAllReduceConfig)
MISSING(ncclAlltoAllConfig)
MISSING(ncclBroadcastConfig)
MISSING(ncclCommGetUniqueId)
MISSING(ncclCommGrow)
MISSING(ncclCommInitAll)
MISSING(ncclCommInitRankScalable)
MISSING(ncclCommMemStats)
MISSING(ncclCommResume)
MISSING(ncclCommRevoke)
MISSING(ncclCommShrink)
MISSING(ncclCommSuspend)
MISSING(ncclCommWindowDeregister)
MISSING(ncclCommWindowRegister)
MISSING(ncclDevCommCreate)
MISSING(ncclDevCommDestroy)
MISSING(ncclGatherConfig)
MISSING(ncclGetLsaMultimemDevicePointer)
MISSING(ncclGetMultimemDeviceLeInfo)
MISSING(ncclGetPeerDeviceLeInfo)
MISSING(ncclGetPeerDevicePointer)
MISSING(ncclGroupSimulateEnd)
MISSING(ncclMemAlloc)
MISSING(ncclMemFree)
MISSING(ncclPutSignal)
MISSING(ncclRedOpCreatePreMulSum)
MISSING(ncclRedOpDestroy)
MISSING(ncclReduceConfig)
MISSING(ncclReduceScatterConfig)
MISSING(ncclSetEncryption)
MISSING(ncclSignal)
MISSING(ncclWaitSignal)
MISSING(ncclWinGetUserPtr)
