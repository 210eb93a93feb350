/* The stand-in NCCL's sends and receives. Those between ncclGroupStart and ncclGroupEnd advance together, as
 * one task. A send ends only when it has been received, as a large one does. */
#include <stdlib.h>

#include "tests/standins/nccl_standin.h"

#define GROUP_MAX_TRANSFERS 256

enum side {
    SENDER,
    RECEIVER,
};

struct transfer {
    nccl_comm comm;
    enum side side;
    int peer;
    void *bytes;
    size_t size;
    struct fault fault;
    unsigned number; /* Within its channel, from 0. */
    bool is_over;
};

struct group {
    cuda_stream stream;
    size_t count;
    struct transfer transfers[GROUP_MAX_TRANSFERS];
};

static _Thread_local int depth;
static _Thread_local struct group *open_group;

static int rank_of(const struct transfer *transfer, enum side side) {
    return side == transfer->side ? transfer->comm->rank : transfer->peer;
}

static struct channel *channel_of(const struct transfer *transfer) {
    return &transfer->comm->board->channels[rank_of(transfer, SENDER)][rank_of(transfer, RECEIVER)];
}

static off_t place_of(const struct transfer *transfer) {
    return FIRST_TRANSFER_PLACE +
           (rank_of(transfer, SENDER) * RANKS_MAX + rank_of(transfer, RECEIVER)) * PLACE_BYTES;
}

static bool advance_send(const struct transfer *send) {
    struct channel *channel = channel_of(send);
    if (channel->done[SENDER] == send->number && channel->done[RECEIVER] == send->number) {
        nccl_write(send->comm, place_of(send), send->bytes, send->size);
        channel->size = send->size;
        channel->done[SENDER]++;
    }
    return nccl_has_reached(send->comm, send->peer, &channel->done[RECEIVER], send->number + 1);
}

/* One of another size than its send never ends. */
static bool advance_receive(const struct transfer *receive) {
    struct channel *channel = channel_of(receive);
    if (channel->done[RECEIVER] != receive->number ||
        !nccl_has_reached(receive->comm, receive->peer, &channel->done[SENDER], receive->number + 1) ||
        channel->size != receive->size)
        return false;
    nccl_read(receive->comm, place_of(receive), receive->bytes, receive->size);
    fault_flip(&receive->fault, receive->bytes, receive->size);
    channel->done[RECEIVER]++;
    return true;
}

static bool advance(const struct transfer *transfer) {
    nccl_comm comm = transfer->comm;
    if (comm->fd < 0)
        return true;
    if (transfer->fault.late_error)
        comm->error = nccl_warn(transfer->fault.late_error, "injected failure during a transfer");
    if (comm->error || transfer->fault.stall)
        return false;
    return transfer->side == SENDER ? advance_send(transfer) : advance_receive(transfer);
}

static cuda_result run_group(void *work) {
    struct group *group = work;
    cuda_result result = DRIVER_OK;
    for (struct transfer *at = group->transfers; at < group->transfers + group->count; at++) {
        if (!at->is_over && (at->is_over = advance(at)))
            at->comm->transfers--;
        if (!at->is_over)
            result = DRIVER_NOT_READY;
    }
    return result;
}

static bool is_connected(void *subject) {
    const struct transfer *transfer = subject;
    enum side other = transfer->side == SENDER ? RECEIVER : SENDER;
    return nccl_has_reached(transfer->comm, transfer->peer, &channel_of(transfer)->connected[other], 1);
}

/* NCCL connects two ranks at their first transfer, whatever NCCL_RUNTIME_CONNECT says, and the host waits. */
static nccl_result connect_group(struct group *group) {
    nccl_result error = NCCL_OK;
    for (struct transfer *at = group->transfers; !error && at < group->transfers + group->count; at++)
        error = nccl_wait_until(at->comm, is_connected, at);
    return error;
}

nccl_result ncclGroupStart(void) {
    depth++;
    return NCCL_OK;
}

nccl_result ncclGroupEnd(void) {
    if (--depth > 0 || !open_group)
        return NCCL_OK;
    struct group *group = open_group;
    open_group = NULL;
    const struct driver_services *driver = group->transfers[0].comm->driver;
    nccl_result error = connect_group(group);
    if (error || driver->is_capturing(group->stream)) {
        free(group);
        return error;
    }
    driver->lock();
    for (struct transfer *at = group->transfers; at < group->transfers + group->count; at++) {
        at->number = at->comm->fd < 0 ? 0 : channel_of(at)->issued[at->side]++;
        at->comm->transfers++;
    }
    driver->unlock();
    driver->enqueue(group->stream, run_group, group);
    return NCCL_OK;
}

static nccl_result add(const char *call, struct transfer transfer, const void *buffer, cuda_stream stream) {
    nccl_comm comm = transfer.comm;
    nccl_result error = nccl_enter(call, comm, &transfer.fault);
    if (error)
        return error;
    if (transfer.peer < 0 || transfer.peer >= comm->world_size)
        return breach(NCCL_INVALID_ARGUMENT, "%s with peer %d", call, transfer.peer);
    if (open_group && open_group->count == GROUP_MAX_TRANSFERS)
        return breach(NCCL_INVALID_USAGE, "the stand-in takes %d transfers in a group", GROUP_MAX_TRANSFERS);
    transfer.bytes = nccl_device_bytes(comm, call, buffer, transfer.size);
    comm->driver->lock();
    if (comm->fd >= 0)
        channel_of(&transfer)->connected[transfer.side] = 1;
    comm->driver->unlock();

    ncclGroupStart();
    if (!open_group)
        open_group = must_alloc(1, sizeof *open_group);
    open_group->stream = stream;
    open_group->transfers[open_group->count++] = transfer;
    return ncclGroupEnd();
}

nccl_result ncclSend(const void *from, size_t count, unsigned type, int peer, nccl_comm comm,
                     cuda_stream stream) {
    struct transfer send = {
        .comm = comm, .side = SENDER, .peer = peer, .size = count * reduce_type_size(type)};
    return add(__func__, send, from, stream);
}

nccl_result ncclRecv(void *to, size_t count, unsigned type, int peer, nccl_comm comm, cuda_stream stream) {
    struct transfer receive = {
        .comm = comm, .side = RECEIVER, .peer = peer, .size = count * reduce_type_size(type)};
    return add(__func__, receive, to, stream);
}
