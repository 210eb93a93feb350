/* The stand-in NCCL's collectives. A call connects at its first use, and then only queues its work on the
 * stream. The work ends once every rank's stream has reached its like. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "tests/standins/nccl_standin.h"

#define FIRST_WITH_FLOAT8 90
#define FIRST_THAT_CONNECTS_LATE NCCL_RELEASE(2, 22, 0)

struct collective {
    enum shape shape;
    struct operation operation;
    struct fault fault;
    nccl_comm comm;
    const unsigned char *from; /* NULL if this rank sends nothing. */
    unsigned char *to;         /* NULL if it receives nothing. */
    unsigned number;           /* Within its communicator, from 0. */
    bool posted;
};

static bool reduces(const struct collective *work) {
    return work->shape == ALL_REDUCE || work->shape == REDUCE || work->shape == REDUCE_SCATTER;
}

/* Whether each rank receives only its own part of what the others send. */
static bool scatters(const struct collective *work) {
    return work->shape == REDUCE_SCATTER || work->shape == ALL_TO_ALL;
}

/* Whether the parts of all ranks end up side by side. */
static bool gathers(const struct collective *work) {
    return work->shape == ALL_GATHER || work->shape == GATHER || work->shape == ALL_TO_ALL;
}

static size_t part_size(const struct operation *operation) {
    return operation->count * reduce_type_size(operation->type);
}

static size_t sent_size(const struct collective *work) {
    return part_size(&work->operation) * (size_t)(scatters(work) ? work->comm->world_size : 1);
}

static size_t received_size(const struct collective *work) {
    return part_size(&work->operation) * (size_t)(gathers(work) ? work->comm->world_size : 1);
}

static off_t place_of(const struct collective *work, int rank) {
    return FIRST_COLLECTIVE_PLACE + (2 * rank + work->number % 2) * PLACE_BYTES;
}

static void post(struct collective *work) {
    nccl_comm comm = work->comm;
    struct seat *seat = &comm->board->seats[comm->rank];
    if (work->from)
        nccl_write(comm, place_of(work, comm->rank), work->from, sent_size(work));
    seat->operations[work->number % 2] = work->operation;
    seat->posted = work->number + 1;
    work->posted = true;
}

/* A script's unequal collectives never end. gpurun's own are a breach. */
static bool agrees(const struct collective *work, int rank) {
    const struct operation *own = &work->operation;
    const struct operation *other = &work->comm->board->seats[rank].operations[work->number % 2];
    bool alike =
        strcmp(own->call, other->call) == 0 && part_size(own) == part_size(other) && own->root == other->root;
    if (!work->comm->driver->serves_script() && (!alike || own->type != other->type || own->op != other->op))
        fatal_breach("ranks disagree: %s(count %zu, type %u, op %u, root %d) meets rank %d's "
                     "%s(count %zu, type %u, op %u, root %d)",
                     own->call, own->count, own->type, own->op, own->root, rank, other->call, other->count,
                     other->type, other->op, other->root);
    return alike;
}

static bool all_have_posted(const struct collective *work) {
    nccl_comm comm = work->comm;
    for (int rank = 0; rank < comm->world_size; rank++)
        if (!nccl_has_reached(comm, rank, &comm->board->seats[rank].posted, work->number + 1) ||
            !agrees(work, rank))
            return false;
    return true;
}

static void fetch(const struct collective *work, int rank, unsigned char *to) {
    size_t size = part_size(&work->operation);
    off_t offset = scatters(work) ? (off_t)size * work->comm->rank : 0;
    nccl_read(work->comm, place_of(work, rank) + offset, to, size);
}

/* Reduces in the order of the ranks. */
static void receive(const struct collective *work) {
    const struct operation *operation = &work->operation;
    fetch(work, work->shape == BROADCAST ? operation->root : 0, work->to);
    AUTO_FREE unsigned char *part = must_alloc(reduces(work) ? part_size(operation) : 0, 1);
    for (int rank = 1; rank < work->comm->world_size; rank++) {
        if (gathers(work))
            fetch(work, rank, work->to + (size_t)rank * part_size(operation));
        if (reduces(work)) {
            fetch(work, rank, part);
            reduce(operation->type, operation->op, work->to, part, operation->count);
        }
    }
    if (operation->op == NCCL_AVERAGE)
        reduce_to_average(operation->type, work->to, operation->count, work->comm->world_size);
    fault_flip(&work->fault, work->to, received_size(work));
}

/* After an error the work stays on the stream until the communicator is aborted, as NCCL's kernels do. */
static cuda_result run_collective(void *opaque) {
    struct collective *work = opaque;
    nccl_comm comm = work->comm;
    if (comm->fd < 0)
        return DRIVER_OK;
    if (comm->finished != work->number)
        return DRIVER_NOT_READY;
    if (work->fault.late_error)
        comm->error = nccl_warn(work->fault.late_error, "injected failure during %s", work->operation.call);
    if (comm->error || work->fault.stall)
        return DRIVER_NOT_READY;
    if (!work->posted)
        post(work);
    if (!all_have_posted(work))
        return DRIVER_NOT_READY;
    if (work->to)
        receive(work);
    comm->finished++;
    return DRIVER_OK;
}

static nccl_result check_type(const struct collective *work) {
    unsigned type = work->operation.type;
    bool float8 = type == NCCL_FLOAT8_E4M3 || type == NCCL_FLOAT8_E5M2;
    if (reduce_type_size(type) == 0 || (type == NCCL_BFLOAT16 && nccl_version() < NCCL_RELEASE(2, 10, 0)) ||
        (float8 && nccl_version() < NCCL_RELEASE(2, 24, 0)))
        return breach(NCCL_INVALID_ARGUMENT, "NCCL %d has no type %u", nccl_version(), type);
    for (int rank = 0; float8 && reduces(work) && rank < work->comm->world_size; rank++)
        if (work->comm->board->seats[rank].gpu.capability < FIRST_WITH_FLOAT8)
            return breach(NCCL_INVALID_ARGUMENT, "reducing 8-bit floats needs sm_90, which rank %d lacks",
                          rank);
    return NCCL_OK;
}

static void find_buffers(struct collective *work, const void *from, void *to) {
    nccl_comm comm = work->comm;
    const char *call = work->operation.call;
    bool is_root = work->operation.root == comm->rank;
    if (work->shape != BROADCAST || is_root)
        work->from = nccl_device_bytes(comm, call, from, sent_size(work));
    if ((work->shape != REDUCE && work->shape != GATHER) || is_root)
        work->to = nccl_device_bytes(comm, call, to, received_size(work));
    if (!work->from || !work->to)
        return;
    uintptr_t source = (uintptr_t)from;
    uintptr_t target = (uintptr_t)to;
    size_t own_part = (size_t)comm->rank * part_size(&work->operation);
    bool in_place = source + (scatters(work) ? own_part : 0) == target + (gathers(work) ? own_part : 0);
    if (!in_place && source < target + received_size(work) && target < source + sent_size(work))
        fatal_breach("%s with buffers that overlap but are not in place", call);
    if (reduces(work) && (source | target) % reduce_type_size(work->operation.type) != 0)
        fatal_breach("%s with a misaligned buffer", call);
}

static bool all_are_connected(void *subject) {
    const struct collective *work = subject;
    nccl_comm comm = work->comm;
    comm->board->seats[comm->rank].connected[work->shape] = 1;
    for (int rank = 0; rank < comm->world_size; rank++)
        if (!nccl_has_reached(comm, rank, &comm->board->seats[rank].connected[work->shape], 1))
            return false;
    return true;
}

/* NCCL connects an algorithm at its first use, and the host waits for all peers meanwhile. Here each kind of
 * collective counts as an algorithm of its own. */
static nccl_result connect_at_first_use(struct collective *work) {
    nccl_comm comm = work->comm;
    if (comm->connected[work->shape])
        return NCCL_OK;
    comm->connected[work->shape] = true;
    const char *late = getenv("NCCL_RUNTIME_CONNECT");
    if ((late && strcmp(late, "0") == 0) || nccl_version() < FIRST_THAT_CONNECTS_LATE)
        return NCCL_OK;
    return nccl_wait_until(comm, all_are_connected, work);
}

static nccl_result enqueue(const char *call, nccl_comm comm, enum shape shape, struct operation operation,
                           const void *from, void *to, cuda_stream stream) {
    struct collective work = {.shape = shape, .operation = operation, .comm = comm};
    nccl_result error = nccl_enter(call, comm, &work.fault);
    if (error || (error = check_type(&work)))
        return error;
    if (!comm->driver->current_gpu())
        return breach(NCCL_CUDA_ERROR, "%s without a context", call);
    if (operation.root < 0 || operation.root >= comm->world_size)
        return breach(NCCL_INVALID_ARGUMENT, "%s with root %d", call, operation.root);
    if (operation.op > NCCL_AVERAGE)
        return breach(NCCL_INVALID_ARGUMENT, "the stand-in does not know operator %u", operation.op);
    memcpy(work.operation.call, call, strlen(call) + 1);
    if (operation.count > 0)
        find_buffers(&work, from, to);
    if ((error = connect_at_first_use(&work)) || comm->driver->is_capturing(stream))
        return error;
    work.number = comm->issued++;
    comm->driver->enqueue(stream, run_collective, memcpy(must_alloc(1, sizeof work), &work, sizeof work));
    return NCCL_OK;
}

nccl_result standin_ncclAllGather(const void *from, void *to, size_t count, unsigned type, nccl_comm comm,
                                  cuda_stream stream) {
    struct operation operation = {.count = count, .type = type};
    return enqueue(THIS_CALL, comm, ALL_GATHER, operation, from, to, stream);
}

nccl_result standin_ncclBroadcast(const void *from, void *to, size_t count, unsigned type, int root,
                                  nccl_comm comm, cuda_stream stream) {
    struct operation operation = {.count = count, .type = type, .root = root};
    return enqueue(THIS_CALL, comm, BROADCAST, operation, from, to, stream);
}

nccl_result standin_ncclAllReduce(const void *from, void *to, size_t count, unsigned type, unsigned op,
                                  nccl_comm comm, cuda_stream stream) {
    struct operation operation = {.count = count, .type = type, .op = op};
    return enqueue(THIS_CALL, comm, ALL_REDUCE, operation, from, to, stream);
}

nccl_result ncclBcast(void *buffer, size_t count, unsigned type, int root, nccl_comm comm,
                      cuda_stream stream) {
    return standin_ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

nccl_result ncclReduce(const void *from, void *to, size_t count, unsigned type, unsigned op, int root,
                       nccl_comm comm, cuda_stream stream) {
    struct operation operation = {.count = count, .type = type, .op = op, .root = root};
    return enqueue(__func__, comm, REDUCE, operation, from, to, stream);
}

nccl_result ncclReduceScatter(const void *from, void *to, size_t count, unsigned type, unsigned op,
                              nccl_comm comm, cuda_stream stream) {
    struct operation operation = {.count = count, .type = type, .op = op};
    return enqueue(__func__, comm, REDUCE_SCATTER, operation, from, to, stream);
}

nccl_result ncclGather(const void *from, void *to, size_t count, unsigned type, int root, nccl_comm comm,
                       cuda_stream stream) {
    struct operation operation = {.count = count, .type = type, .root = root};
    return enqueue(__func__, comm, GATHER, operation, from, to, stream);
}

nccl_result ncclAlltoAll(const void *from, void *to, size_t count, unsigned type, nccl_comm comm,
                         cuda_stream stream) {
    struct operation operation = {.count = count, .type = type};
    return enqueue(__func__, comm, ALL_TO_ALL, operation, from, to, stream);
}
