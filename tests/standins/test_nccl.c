/* The stand-in NCCL moves data between processes, and rejects what the real one rejects. */
#include "tests/unit/unit.h"

#include <signal.h>
#include <stdlib.h>

#include "tests/standins/trial.h"

static cuda_stream stream;
static nccl_comm comm;

static nccl_result join_on(int ordinal, int world_size, int rank) {
    stream = trial_open_device(ordinal);
    return nccl.ncclCommInitRank(&comm, world_size, trial_id(rank), rank);
}

static void *buffer_with(uint64_t value) {
    return nccl_buffer(trial_upload(&value, sizeof value));
}

/* Returns the asynchronous error, or 0 once the stream is empty. */
static nccl_result finish(void) {
    nccl_result error = NCCL_OK;
    while (error == NCCL_OK && cuda.cuStreamQuery(stream) == DRIVER_NOT_READY)
        CHECK(usleep(200) == 0 && nccl.ncclCommGetAsyncError(comm, &error) == NCCL_OK);
    return error;
}

static uint64_t content(void *buffer) {
    uint64_t value = 0;
    CHECK(finish() == NCCL_OK && cuda.cuMemcpyDtoH(&value, (uintptr_t)buffer, sizeof value) == DRIVER_OK);
    return value;
}

static uint64_t reduced(uint64_t value, unsigned type, unsigned op) {
    void *buffer = buffer_with(value);
    CHECK(nccl.ncclAllReduce(buffer, buffer, 1, type, op, comm, stream) == NCCL_OK);
    return content(buffer);
}

static void exchange(int rank) {
    CHECK(join_on(rank, 3, rank) == NCCL_OK);
    void *own = buffer_with(0x10U + (unsigned)rank);
    void *all = buffer_with(0);
    CHECK(nccl.ncclAllGather(own, all, 1, NCCL_UINT8, comm, stream) == NCCL_OK);
    CHECK(nccl.ncclBroadcast(own, own, 1, NCCL_INT64, 2, comm, stream) == NCCL_OK);
    CHECK(content(all) == (rank == 1 ? 0x131110 : 0x121110) && content(own) == 0x12);
    for (unsigned round = 0; round < 20; round++)
        CHECK(reduced(round * (unsigned)rank, NCCL_UINT32, NCCL_SUM) == 3 * round);
    CHECK(nccl.ncclCommDestroy(comm) == NCCL_OK);
}

TEST(test_data_moves_between_processes_and_a_bit_can_flip) {
    trial_run((struct trial){.body = exchange, .ranks = 3, .faults = "1:ncclAllGather=flip2"});
}

static void add_in_every_type(int rank) {
    static const struct {
        unsigned type, op;
        uint64_t given[2], result;
    } cases[] = {
        {NCCL_UINT8, NCCL_SUM, {200, 100}, 44},
        {NCCL_INT8, NCCL_MAX, {0xff, 1}, 1},
        {NCCL_UINT8, NCCL_MAX, {0xff, 1}, 0xff},
        /* 1 + 2 = 3. */
        {NCCL_FLOAT64, NCCL_SUM, {0x3ff0000000000000, 0x4000000000000000}, 0x4008000000000000},
        {NCCL_FLOAT32, NCCL_SUM, {0x3f800000, 0x40000000}, 0x40400000},
        {NCCL_FLOAT16, NCCL_SUM, {0x3c00, 0x4000}, 0x4200},
        {NCCL_BFLOAT16, NCCL_SUM, {0x3f80, 0x4000}, 0x4040},
        {NCCL_FLOAT8_E4M3, NCCL_SUM, {0x38, 0x40}, 0x44},
        {NCCL_FLOAT8_E5M2, NCCL_SUM, {0x3c, 0x40}, 0x42},
        /* Adding 1 is lost on 2048, 256, 16 and 8. */
        {NCCL_FLOAT16, NCCL_SUM, {0x6800, 0x3c00}, 0x6800},
        {NCCL_BFLOAT16, NCCL_SUM, {0x4380, 0x3f80}, 0x4380},
        {NCCL_FLOAT8_E4M3, NCCL_SUM, {0x58, 0x38}, 0x58},
        {NCCL_FLOAT8_E5M2, NCCL_SUM, {0x48, 0x3c}, 0x48},
        /* Zero, subnormal numbers, a negative sum and an overflow. */
        {NCCL_FLOAT16, NCCL_SUM, {0, 0}, 0},
        {NCCL_FLOAT16, NCCL_SUM, {0x0001, 0x03ff}, 0x0400},
        {NCCL_FLOAT16, NCCL_SUM, {0x3c00, 0xc000}, 0xbc00},
        {NCCL_FLOAT16, NCCL_SUM, {0x7bff, 0x7bff}, 0x7c00},
    };
    CHECK(join_on(rank, 2, rank) == NCCL_OK);
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        CHECK(reduced(cases[i].given[rank], cases[i].type, cases[i].op) == cases[i].result);
}

static void add_float8(int rank) {
    CHECK(join_on(rank, 2, rank) == NCCL_OK);
    void *buffer = buffer_with(0);
    CHECK(nccl.ncclAllReduce(buffer, buffer, 1, NCCL_FLOAT8_E4M3, NCCL_SUM, comm, stream) ==
          NCCL_INVALID_ARGUMENT);
}

TEST(test_sums_round_in_their_type_which_must_exist) {
    trial_run((struct trial){.body = add_in_every_type, .ranks = 2});
    trial_run((struct trial){.body = add_float8, .ranks = 2, .gpus = "90,89", .breach = "needs sm_90"});
    trial_run((struct trial){
        .body = add_float8, .ranks = 2, .faults = "*:nccl_version=22304", .breach = "no type"});
}

static void share_a_gpu(int rank) {
    CHECK(join_on(0, 2, rank) == NCCL_INVALID_USAGE && !comm);
    CHECK(strstr(nccl_explain(&nccl, NCCL_INVALID_USAGE).text, "(NCCL error 5): Duplicate GPU detected"));
}

static void share_a_gpu_as_two_hosts(int rank) {
    setenv("NCCL_HOSTID", rank == 0 ? "a" : "b", true);
    CHECK(join_on(0, 2, rank) == NCCL_OK && reduced(2, NCCL_INT32, NCCL_SUM) == 4);
}

static void mix_versions(int rank) {
    CHECK(strcmp(nccl_version_name(nccl.version).text, rank == 0 ? "2.28.9" : "2.8.4") == 0);
    CHECK(join_on(rank, 2, rank) == NCCL_INVALID_USAGE && strstr(nccl.ncclGetLastError(NULL), "Mismatched"));
}

static void lose_the_maker(int rank) {
    trial_id(rank);
    CHECK(rank == 0 || join_on(rank, 2, rank) == NCCL_SYSTEM_ERROR);
}

static void reuse_the_id(int rank) {
    CHECK(join_on(rank, 1, rank) == NCCL_OK && nccl.ncclCommDestroy(comm) == NCCL_OK);
    join_on(rank, 1, rank);
}

static void join_without_context(int rank) {
    CHECK(nccl.ncclCommInitRank(&comm, 1, trial_id(rank), rank) == NCCL_CUDA_ERROR);
}

TEST(test_init_refuses_what_nccl_refuses) {
    trial_run((struct trial){.body = share_a_gpu, .ranks = 2});
    trial_run((struct trial){.body = share_a_gpu_as_two_hosts, .ranks = 2});
    trial_run((struct trial){.body = mix_versions, .ranks = 2, .faults = "1:nccl_version=2804"});
    trial_run((struct trial){.body = lose_the_maker, .ranks = 2});
    trial_run((struct trial){.body = reuse_the_id, .breach = "joins twice", .signal = SIGABRT});
    trial_run((struct trial){.body = join_without_context, .breach = "without a current context"});
}

static enum {
    CALL,
    COUNT,
    TYPE,
    OPERATOR,
    ROOT,
    ASPECT_COUNT
} aspect;

static void disagree(int rank) {
    setenv("NCCL_RUNTIME_CONNECT", "0", true);
    CHECK(join_on(rank, 2, rank) == NCCL_OK);
    void *buffer = buffer_with(0);
    bool odd = rank == 1;
    if (aspect == ROOT || (aspect == CALL && odd))
        nccl.ncclBroadcast(buffer, buffer, 1, NCCL_INT8, aspect == ROOT ? rank : 0, comm, stream);
    else
        nccl.ncclAllReduce(buffer, buffer, aspect == COUNT && odd ? 2 : 1,
                           aspect == TYPE && odd ? NCCL_UINT8 : NCCL_INT8,
                           aspect == OPERATOR && odd ? NCCL_MAX : NCCL_SUM, comm, stream);
    finish();
}

static void send_host_memory(int rank) {
    int value = 0;
    CHECK(join_on(rank, 1, rank) == NCCL_OK);
    nccl.ncclAllGather(&value, buffer_with(0), 1, NCCL_INT32, comm, stream);
}

TEST(test_ranks_must_agree_and_use_device_memory) {
    for (aspect = CALL; aspect < ASPECT_COUNT; aspect++)
        trial_run(
            (struct trial){.body = disagree, .ranks = 2, .breach = "ranks disagree", .signal = SIGABRT});
    trial_run((struct trial){.body = send_host_memory, .breach = "outside device memory", .signal = SIGABRT});
}

static void lose_a_peer_while_connecting(int rank) {
    CHECK(join_on(rank, 2, rank) == NCCL_OK && reduced(1, NCCL_INT32, NCCL_SUM) == 2);
    void *buffer = buffer_with(0);
    CHECK(rank == 1 ||
          nccl.ncclBroadcast(buffer, buffer, 1, NCCL_UINT8, 1, comm, stream) == NCCL_REMOTE_ERROR);
}

TEST(test_the_host_waits_for_its_peers_at_the_first_use_of_a_collective) {
    trial_run((struct trial){.body = lose_a_peer_while_connecting, .ranks = 2});
}

static void lose_a_peer(int rank) {
    setenv("NCCL_RUNTIME_CONNECT", "0", true);
    CHECK(join_on(rank, 2, rank) == NCCL_OK);
    if (rank == 1)
        _exit(0);
    void *buffer = buffer_with(0);
    CHECK(nccl.ncclBroadcast(buffer, buffer, 1, NCCL_UINT8, 1, comm, stream) == NCCL_OK);
    CHECK(finish() == NCCL_REMOTE_ERROR && cuda.cuStreamQuery(stream) == DRIVER_NOT_READY);
}

static void abort_after_the_loss(int rank) {
    lose_a_peer(rank);
    CHECK(nccl.ncclCommAbort(comm) == NCCL_OK && trial_wait(stream) == DRIVER_OK);
}

static void destroy_after_the_loss(int rank) {
    lose_a_peer(rank);
    nccl.ncclCommDestroy(comm);
}

TEST(test_a_dead_peer_is_a_late_error_that_needs_an_abort) {
    trial_run((struct trial){.body = abort_after_the_loss, .ranks = 2});
    trial_run((struct trial){
        .body = destroy_after_the_loss, .ranks = 2, .breach = "ncclCommAbort", .signal = SIGABRT});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_data_moves_between_processes_and_a_bit_can_flip),
        cmocka_unit_test(test_sums_round_in_their_type_which_must_exist),
        cmocka_unit_test(test_init_refuses_what_nccl_refuses),
        cmocka_unit_test(test_ranks_must_agree_and_use_device_memory),
        cmocka_unit_test(test_the_host_waits_for_its_peers_at_the_first_use_of_a_collective),
        cmocka_unit_test(test_a_dead_peer_is_a_late_error_that_needs_an_abort),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
