/* The stand-in driver's streams. gpurun's own work runs only while the host waits for it, so a missing wait
 * reads garbage. A script's work runs as soon as it can. The default stream and the blocking ones share one
 * queue, as the real ones wait for each other. */
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/standins/driver.h"

#define POLL_FIRST_USEC 100
#define POLL_LONGEST_USEC 10000
/* A real launch blocks at about this depth. */
#define QUEUE_MAX_TASKS 1024
/* CU_STREAM_LEGACY is 1 and CU_STREAM_PER_THREAD is 2. */
#define LAST_BUILT_IN_HANDLE 2

struct task {
    struct task *next;
    work_step *step;
    void *work;
};

/* Never freed, so that a stale handle is recognised. */
struct CUstream_st {
    cuda_stream next;
    bool non_blocking;
    bool destroyed;
    bool capturing;
    bool fresh; /* Work was added since the last query. */
    struct task *first;
    struct task *last;
    unsigned length;
};

static struct CUstream_st default_stream;
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_cond_t work_is_left = PTHREAD_COND_INITIALIZER;

void driver_lock(void) {
    pthread_mutex_lock(&lock);
}

void driver_unlock(void) {
    pthread_mutex_unlock(&lock);
}

static bool exists(cuda_stream stream) {
    for (cuda_stream at = &default_stream; at; at = at->next)
        if (at == stream)
            return !at->destroyed;
    return false;
}

static cuda_stream resolve(cuda_stream stream) {
    if ((uintptr_t)stream <= LAST_BUILT_IN_HANDLE)
        return &default_stream;
    if (!exists(stream))
        fatal_breach("use of a stream that does not exist");
    return stream;
}

static cuda_stream queue_of(cuda_stream stream) {
    stream = resolve(stream);
    return stream->non_blocking ? stream : &default_stream;
}

/* The functions from here to `poll` need the lock. */

static cuda_result advance(cuda_stream queue) {
    while (queue->first) {
        struct task *task = queue->first;
        cuda_result result = task->step(task->work);
        if (result == DRIVER_NOT_READY)
            return result;
        queue->first = task->next;
        queue->length--;
        free(task->work);
        free(task);
        if (result != DRIVER_OK) {
            driver_poison(result);
            return result;
        }
    }
    return DRIVER_OK;
}

/* Goes round again after any progress, since streams wait for each other's events. */
static cuda_result advance_all(void) {
    for (bool moved = true; moved;) {
        moved = false;
        for (cuda_stream at = &default_stream; at; at = at->next) {
            unsigned length = at->length;
            cuda_result result = advance(at);
            if (result != DRIVER_OK && result != DRIVER_NOT_READY)
                return result;
            moved = moved || at->length < length;
        }
    }
    return DRIVER_OK;
}

static bool is_empty(void *queue) {
    return ((cuda_stream)queue)->length == 0;
}

static bool has_room(void *queue) {
    return ((cuda_stream)queue)->length < QUEUE_MAX_TASKS;
}

static bool all_are_empty(UNUSED void *subject) {
    cuda_stream at = &default_stream;
    while (at && is_empty(at))
        at = at->next;
    return !at;
}

static cuda_result poll(wait_condition *condition, void *subject) {
    driver_lock();
    cuda_result result = advance_all();
    if (!result && !condition(subject))
        result = DRIVER_NOT_READY;
    driver_unlock();
    return result;
}

cuda_result stream_wait_until(wait_condition *condition, void *subject) {
    cuda_result result = DRIVER_OK;
    useconds_t pause = POLL_FIRST_USEC;
    while ((result = poll(condition, subject)) == DRIVER_NOT_READY) {
        usleep(pause);
        /* A job that hangs must leave the cores to the other tests. */
        pause += pause < POLL_LONGEST_USEC ? pause / 8 : 0;
    }
    return result;
}

static void *run_device(UNUSED void *unused) {
    for (;;) {
        driver_lock();
        while (all_are_empty(NULL))
            pthread_cond_wait(&work_is_left, &lock);
        driver_unlock();
        stream_drain(true);
    }
    return NULL;
}

void stream_start_device(void) {
    sigset_t all;
    sigset_t before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, run_device, NULL) != 0)
        fatal_breach("the stand-in cannot start its thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

cuda_result stream_enqueue(cuda_stream stream, work_step *step, void *work) {
    if (stream_is_capturing(stream)) {
        free(work);
        return DRIVER_OK;
    }
    cuda_stream queue = queue_of(stream);
    if (driver_serves_script())
        stream_wait_until(has_room, queue);
    struct task *task = must_alloc(1, sizeof *task);
    *task = (struct task){.step = step, .work = work};
    driver_lock();
    *(queue->first ? &queue->last->next : &queue->first) = task;
    queue->last = task;
    queue->length++;
    queue->fresh = true;
    if (driver_serves_script() && advance(queue) == DRIVER_NOT_READY)
        pthread_cond_signal(&work_is_left);
    driver_unlock();
    return DRIVER_OK;
}

cuda_result stream_synchronize(cuda_stream stream) {
    return stream_wait_until(is_empty, queue_of(stream));
}

cuda_result stream_drain(bool non_blocking_too) {
    if (non_blocking_too)
        return stream_wait_until(all_are_empty, NULL);
    /* Only this queue advances, so that a missing wait for another shows. */
    for (;; usleep(POLL_FIRST_USEC)) {
        driver_lock();
        cuda_result result = advance(&default_stream);
        driver_unlock();
        if (result != DRIVER_NOT_READY)
            return result;
    }
}

bool stream_is_idle(cuda_stream stream) {
    return poll(is_empty, queue_of(stream)) == DRIVER_OK;
}

bool stream_is_capturing(cuda_stream stream) {
    driver_lock();
    bool capturing = resolve(stream)->capturing;
    driver_unlock();
    return capturing;
}

void stream_join_capture(cuda_stream stream) {
    driver_lock();
    resolve(stream)->capturing = true;
    driver_unlock();
}

void stream_end_capture(void) {
    driver_lock();
    for (cuda_stream at = &default_stream; at; at = at->next)
        at->capturing = false;
    driver_unlock();
}

unsigned *stream_capture_mode(void) {
    static _Thread_local unsigned mode;
    return &mode;
}

cuda_result standin_cuStreamCreate(cuda_stream *stream, unsigned flags) {
    struct fault fault;
    cuda_result error = driver_enter(THIS_CALL, &fault);
    if (error)
        return error;
    if (flags > DRIVER_STREAM_NON_BLOCKING)
        return breach(DRIVER_INVALID_VALUE, "cuStreamCreate with flags %u", flags);
    *stream = must_alloc(1, sizeof **stream);
    driver_lock();
    **stream = (struct CUstream_st){.next = default_stream.next, .non_blocking = flags != 0};
    default_stream.next = *stream;
    driver_unlock();
    return DRIVER_OK;
}

cuda_result standin_cuStreamQuery(cuda_stream stream) {
    struct fault fault;
    cuda_result error = driver_enter(THIS_CALL, &fault);
    if (error)
        return error;
    cuda_stream queue = queue_of(stream);
    driver_lock();
    cuda_result result = queue->fresh && queue->first ? DRIVER_NOT_READY : advance(queue);
    queue->fresh = false;
    driver_unlock();
    return result;
}

cuda_result standin_cuStreamDestroy(cuda_stream stream) {
    struct fault fault;
    cuda_result error = driver_enter(THIS_CALL, &fault);
    if (error)
        return error;
    if (!exists(stream))
        return breach(DRIVER_INVALID_HANDLE, "cuStreamDestroy of a stream that does not exist");
    stream->destroyed = true;
    return DRIVER_OK;
}
