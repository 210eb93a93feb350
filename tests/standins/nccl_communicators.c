/* The stand-in NCCL's exports, ids and communicators. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/standins/nccl_standin.h"

#define ID_MAGIC 0x6e63636cU
#define MAKER RANKS_MAX

NCCL_FUNCTIONS(STANDIN_EXPORT)

/* At the end of the id, so that a cut copy shows. */
struct address {
    unsigned long long nonce;
    pid_t pid;
    int fd;
    unsigned magic;
};
#define ADDRESS_OFFSET (sizeof(nccl_id) - sizeof(struct address))

static char last_warning[256];
static _Atomic(nccl_comm) communicators;

int nccl_version(void) {
    return (int)fault_setting("nccl_version", NCCL_RELEASE(2, 28, 9));
}

nccl_result nccl_warn(nccl_result result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_warning, sizeof last_warning, format, arguments);
    va_end(arguments);
    return result;
}

static nccl_result injected(const char *call, struct fault fault) {
    return fault.error ? nccl_warn(fault.error, "injected failure of %s", call) : NCCL_OK;
}

nccl_result nccl_enter(const char *call, nccl_comm comm, struct fault *ret) {
    nccl_comm known = communicators;
    while (known && known != comm)
        known = known->next;
    /* torch's watchdog polls a communicator that another thread may just have ended. */
    if (!known || (known->fd < 0 && !known->driver->serves_script()))
        fatal_breach("%s with a communicator that does not exist", call);
    *ret = fault_at(call);
    return injected(call, *ret);
}

static void hold_lock(int fd, int byte) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};
    if (fcntl(fd, F_OFD_SETLK, &lock) < 0)
        fatal_breach("the stand-in cannot lock its shared file");
}

static bool is_alive(const struct ncclComm *comm, int rank) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = rank, .l_len = 1};
    return rank == comm->rank || (fcntl(comm->fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

bool nccl_has_reached(nccl_comm comm, int rank, const atomic_uint *counter, unsigned value) {
    if (*counter >= value)
        return true;
    /* gpurun's handshake must cope with the error that sockets give. Between the GPUs of one machine, where a
     * script runs, the real library notices nothing. The counter is read again as a rank may post and leave.
     */
    if (!is_alive(comm, rank) && *counter < value &&
        !fault_setting("dead_peer_hangs", comm->driver->serves_script()))
        comm->error = nccl_warn(NCCL_REMOTE_ERROR, "socketProgress: Connection closed by remote peer");
    return false;
}

void *nccl_device_bytes(const struct ncclComm *comm, const char *call, const void *buffer, size_t size) {
    void *bytes = comm->driver->bytes((uintptr_t)buffer, size);
    if (!bytes && size > 0)
        fatal_breach("%s with a buffer outside device memory", call);
    return bytes;
}

void nccl_write(const struct ncclComm *comm, off_t place, const void *from, size_t size) {
    if (pwrite(comm->fd, from, size, place) != (ssize_t)size)
        fatal_breach("the stand-in cannot write its shared file");
}

void nccl_read(const struct ncclComm *comm, off_t place, void *to, size_t size) {
    if (pread(comm->fd, to, size, place) != (ssize_t)size)
        fatal_breach("the stand-in cannot read its shared file");
}

struct meeting {
    nccl_comm comm;
    wait_condition *condition;
    void *subject;
};

static bool is_over(void *subject) {
    const struct meeting *meeting = subject;
    return meeting->comm->fd < 0 || meeting->comm->error || meeting->condition(meeting->subject);
}

nccl_result nccl_wait_until(nccl_comm comm, wait_condition *condition, void *subject) {
    if (comm->driver->wait_until(is_over, &(struct meeting){comm, condition, subject}) != DRIVER_OK)
        return NCCL_CUDA_ERROR;
    return comm->fd < 0 ? nccl_warn(NCCL_INTERNAL_ERROR, "the communicator was aborted") : comm->error;
}

nccl_result standin_ncclGetVersion(int *version) {
    nccl_result error = injected(THIS_CALL, fault_at(THIS_CALL));
    if (!error)
        *version = nccl_version();
    return error;
}

const char *standin_ncclGetErrorString(nccl_result result) {
    static const char *const names[] = {
        "no error",
        "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "internal error - please report this issue to the NCCL developers",
        "invalid argument (run with NCCL_DEBUG=WARN for details)",
        "invalid usage (run with NCCL_DEBUG=WARN for details)",
        "remote process exited or there was a network error",
        "NCCL operation in progress",
    };
    return result < COUNT_OF(names) ? names[result] : "unknown result code";
}

const char *standin_ncclGetLastError(UNUSED nccl_comm comm) {
    return last_warning;
}

nccl_result standin_ncclGetUniqueId(nccl_id *id) {
    nccl_result error = injected(THIS_CALL, fault_at(THIS_CALL));
    if (error)
        return error;
    if (getenv("NCCL_COMM_ID"))
        return breach(NCCL_INVALID_USAGE, "NCCL_COMM_ID would replace the id's address");
    /* Like the real one, it lifts the descriptor limit and leaves a descriptor that survives exec. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    struct address address = {.magic = ID_MAGIC, .pid = getpid(), .fd = memfd_create("standin-nccl", 0)};
    if (address.fd < 0 || getrandom(&address.nonce, sizeof address.nonce, 0) < 0 ||
        ftruncate(address.fd, sizeof(struct board)) < 0 ||
        write(address.fd, &address.nonce, sizeof address.nonce) < 0)
        fatal_breach("the stand-in cannot make its shared file");
    hold_lock(address.fd, MAKER);
    /* Real ids hold zeros and are not text. */
    memset(id->bytes, 0xff, sizeof id->bytes);
    id->bytes[1] = '\0';
    memcpy(id->bytes + ADDRESS_OFFSET, &address, sizeof address);
    return NCCL_OK;
}

static nccl_result maker_is_gone(void) {
    return nccl_warn(NCCL_SYSTEM_ERROR, "socketPollConnect: connect returned Connection refused");
}

static nccl_result open_board(nccl_comm comm, const nccl_id *id) {
    struct address address;
    memcpy(&address, id->bytes + ADDRESS_OFFSET, sizeof address);
    if (address.magic != ID_MAGIC)
        fatal_breach("ncclCommInitRank with an id that ncclGetUniqueId did not make");
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)address.pid, address.fd);
    comm->fd = open(path, O_RDWR | O_CLOEXEC);
    unsigned long long nonce = 0;
    if (comm->fd < 0 || pread(comm->fd, &nonce, sizeof nonce, 0) < 0 || nonce != address.nonce)
        return maker_is_gone();
    comm->board = mmap(NULL, sizeof *comm->board, PROT_READ | PROT_WRITE, MAP_SHARED, comm->fd, 0);
    if (comm->board == MAP_FAILED)
        fatal_breach("the stand-in cannot map its shared file");
    madvise(comm->board, sizeof *comm->board, MADV_DONTDUMP);
    return NCCL_OK;
}

static void take_seat(nccl_comm comm) {
    struct seat *seat = &comm->board->seats[comm->rank];
    if (atomic_exchange(&seat->taken, true))
        fatal_breach("rank %d joins twice with one id", comm->rank);
    hold_lock(comm->fd, comm->rank);
    const char *host = getenv("NCCL_HOSTID");
    snprintf(seat->host, sizeof seat->host, "%s", host ? host : "");
    seat->world_size = comm->world_size;
    seat->version = nccl_version();
    seat->gpu = *comm->driver->current_gpu();
    seat->ready = true;
}

static bool all_have_joined(nccl_comm comm) {
    int joined = 0;
    for (int rank = 0; rank < RANKS_MAX; rank++) {
        const struct seat *seat = &comm->board->seats[rank];
        if (!seat->ready)
            continue;
        if (seat->world_size != comm->world_size)
            fatal_breach("ranks join with world sizes %d and %d", comm->world_size, seat->world_size);
        joined++;
    }
    return joined == comm->world_size;
}

static nccl_result check_peers(nccl_comm comm) {
    const struct seat *seats = comm->board->seats;
    for (int a = 0; a < comm->world_size; a++) {
        if (seats[a].version != nccl_version())
            return nccl_warn(NCCL_INVALID_USAGE,
                             "Mismatched NCCL version detected : rank %d version %d rank %d version %d", a,
                             seats[a].version, comm->rank, nccl_version());
        for (int b = 0; b < a; b++)
            if (seats[a].gpu.slot == seats[b].gpu.slot && strcmp(seats[a].host, seats[b].host) == 0)
                return nccl_warn(NCCL_INVALID_USAGE,
                                 "Duplicate GPU detected : rank %d and rank %d both on CUDA device %x000", b,
                                 a, machine_bus(&seats[a].gpu));
    }
    return NCCL_OK;
}

static bool is_settled(void *subject) {
    nccl_comm comm = subject;
    /* In this order, since the maker may leave as soon as all have joined. */
    bool maker_lives = is_alive(comm, MAKER);
    return all_have_joined(comm) || !maker_lives;
}

static nccl_result join(nccl_comm comm, const nccl_id *id) {
    nccl_result error = open_board(comm, id);
    if (error)
        return error;
    take_seat(comm);
    if ((error = nccl_wait_until(comm, is_settled, comm)))
        return error;
    return all_have_joined(comm) ? check_peers(comm) : maker_is_gone();
}

static void leave(nccl_comm comm) {
    comm->driver->lock();
    if (comm->board)
        munmap(comm->board, sizeof *comm->board);
    comm->board = NULL;
    close_fd(&comm->fd);
    comm->driver->unlock();
}

static void print_debug_lines(void) {
    const char *level = getenv("NCCL_DEBUG");
    if (level)
        dprintf(STDOUT_FILENO, "NCCL version %d (stand-in)\n", nccl_version());
    if (level && strcasecmp(level, "INFO") == 0)
        dprintf(STDOUT_FILENO, "host:1:1 [0] NCCL INFO Using network Socket\n");
}

nccl_result standin_ncclCommInitRank(nccl_comm *ret, int world_size, nccl_id id, int rank) {
    print_debug_lines();
    nccl_result error = injected(THIS_CALL, fault_at(THIS_CALL));
    if (error)
        return error;
    void *cuda = dlopen(CUDA_LIBRARY, RTLD_NOW | RTLD_NOLOAD);
    const struct driver_services *driver = cuda ? dlsym(cuda, DRIVER_SERVICES_SYMBOL) : NULL;
    if (!driver || !driver->current_gpu())
        return breach(NCCL_CUDA_ERROR, "ncclCommInitRank without a current context of the stand-in driver");
    if (world_size > RANKS_MAX || rank < 0 || rank >= world_size)
        return breach(NCCL_INVALID_ARGUMENT, "ncclCommInitRank as rank %d of %d", rank, world_size);
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && strcmp(blocking, "0") == 0 && !driver->serves_script())
        return breach(NCCL_IN_PROGRESS, "NCCL_COMM_BLOCKING=0 makes calls return before they are done");

    nccl_comm comm = must_alloc(1, sizeof *comm);
    *comm = (struct ncclComm){.driver = driver, .fd = -1, .rank = rank, .world_size = world_size};
    driver->lock();
    comm->next = communicators;
    communicators = comm;
    driver->unlock();
    error = join(comm, &id);
    if (error)
        leave(comm);
    else
        *ret = comm;
    return error;
}

nccl_result standin_ncclCommGetAsyncError(nccl_comm comm, nccl_result *error) {
    struct fault fault;
    nccl_result own_error = nccl_enter(THIS_CALL, comm, &fault);
    if (!own_error)
        *error = comm->error;
    return own_error;
}

/* This rank's queued work ends without its data. NCCL lets a null communicator pass here and below. */
nccl_result standin_ncclCommAbort(nccl_comm comm) {
    if (!comm)
        return NCCL_OK;
    struct fault fault;
    nccl_result error = nccl_enter(THIS_CALL, comm, &fault);
    if (!error)
        leave(comm);
    return error;
}

static bool has_no_work(void *subject) {
    const struct ncclComm *comm = subject;
    return comm->finished == comm->issued && comm->transfers == 0;
}

nccl_result ncclCommFinalize(nccl_comm comm) {
    return !comm || comm->fd < 0 ? NCCL_OK : nccl_wait_until(comm, has_no_work, comm);
}

nccl_result standin_ncclCommDestroy(nccl_comm comm) {
    if (!comm)
        return NCCL_OK;
    struct fault fault;
    nccl_result error = nccl_enter(THIS_CALL, comm, &fault);
    if (error)
        return error;
    if (comm->error)
        fatal_breach("ncclCommDestroy after an error waits for ever; it needs ncclCommAbort");
    if (!comm->driver->current_gpu())
        fatal_breach("ncclCommDestroy after the context is gone");
    error = ncclCommFinalize(comm);
    leave(comm);
    return error;
}
