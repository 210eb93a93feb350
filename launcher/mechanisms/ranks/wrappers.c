#include "launcher/mechanisms/ranks/wrappers.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/files.h"
#include "common/text.h"
#include "launcher/mechanisms/ranks/processes.h"

#define STEP_USEC (10 * USEC_PER_MSEC)
/* How many steps a process has to come to a stop, and a shell to run its trap. */
#define STOPPING_STEPS 50
#define TRAP_STEPS 30
/* A shell that has not had the CPU yet gets this many more. */
#define LATE_TRAP_STEPS 100
#define DEPTH_MAX 8

struct target {
    int pid;
    unsigned depth; /* 0 for the wrapper itself. */
    bool may_forward;
    bool is_paused;
};

/* One signal on its way down one tree. */
struct descent {
    LIST_ENTRY(descent) link;
    int signo;
    struct target *targets;
    size_t count;
    unsigned depth; /* The next to get the signal. */
    unsigned steps; /* Since the one above it got it. */
};

struct wrappers {
    LIST_HEAD(, descent) descents;
    sd_event_source *timer;
};

static bool is_shell(const char *program) {
    static const char *const shells[] = {"sh",  "bash",  "dash", "ash", "busybox", "zsh",
                                         "ksh", "ksh93", "mksh", "csh", "tcsh",    "fish"};
    for (size_t i = 0; i < COUNT_OF(shells); i++)
        if (text_equal(program, shells[i]))
            return true;
    return false;
}

static char *program_of(int pid) {
    AUTO_FREE char *path = process_read_link(pid, "exe");
    return must_copy(path_name(path));
}

/* Adds the process if it is Python, handles the signal, or is a shell with such a process below it. Like
 * torchrun's signal, this stays within the rank's process group. Returns whether anything was added. */
static bool add_targets(struct descent *descent, int pid, int group, unsigned depth, bool is_below_trap) {
    struct process_status status;
    if (depth > DEPTH_MAX || !process_read_status(pid, &status) || (depth > 0 && status.group != group))
        return false;
    AUTO_FREE char *program = program_of(pid);
    bool is_wrapper = is_shell(program), handles = signal_mask_has(status.handled_signals, descent->signo);
    bool is_program = !is_wrapper && (handles || text_starts_with(program, "python"));
    AUTO_RANKS children = {0};
    if (!is_program)
        process_find_children(pid, &children);
    bool has_targets = false;
    for (size_t i = 0; i < children.count; i++)
        has_targets |=
            add_targets(descent, (int)children.items[i], status.group, depth + 1, is_below_trap || handles);
    if (depth > 0 && !is_program && !(is_wrapper && (handles || has_targets)))
        return has_targets;
    descent->targets = must_resize(descent->targets, descent->count + 1, sizeof *descent->targets);
    descent->targets[descent->count++] = (struct target){
        .pid = pid, .depth = depth, .may_forward = handles && has_targets, .is_paused = is_below_trap};
    return true;
}

/* A wrapper may pass on another signal than the one that it got. */
static bool has_signal_pending(int pid) {
    static const int signals[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
    uint64_t pending = process_pending_signals(pid);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        if (signal_mask_has(pending, signals[i]))
            return true;
    return false;
}

static char state_of(int pid) {
    struct process_status status;
    return process_read_status(pid, &status) ? status.state : 'Z';
}

static bool must_wait(const struct descent *descent) {
    for (const struct target *target = descent->targets; target < descent->targets + descent->count;
         target++) {
        if (descent->depth == 0 && target->is_paused && descent->steps < STOPPING_STEPS) {
            char state = state_of(target->pid);
            if (state != 'T' && state != 'Z')
                return true;
        } else if (target->may_forward && target->depth + 1 == descent->depth) {
            if (descent->steps < TRAP_STEPS ||
                (descent->steps < LATE_TRAP_STEPS && state_of(target->pid) == 'R'))
                return true;
        }
    }
    return false;
}

/* Returns whether all have the signal. */
static bool advance(struct descent *descent) {
    for (; descent->depth <= DEPTH_MAX && !must_wait(descent); descent->depth++, descent->steps = 0) {
        for (const struct target *target = descent->targets; target < descent->targets + descent->count;
             target++) {
            if (target->depth != descent->depth)
                continue;
            if (!target->is_paused || !has_signal_pending(target->pid))
                kill(target->pid, descent->signo);
            kill(target->pid, SIGCONT);
        }
    }
    descent->steps++;
    return descent->depth > DEPTH_MAX;
}

static void descent_free(struct descent *descent) {
    LIST_REMOVE(descent, link);
    free(descent->targets);
    free(descent);
}

static int on_timer(UNUSED sd_event_source *source, UNUSED uint64_t usec, void *context) {
    struct wrappers *wrappers = context;
    for (struct descent *each = LIST_FIRST(&wrappers->descents), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (advance(each))
            descent_free(each);
    }
    loop_arm_timer(wrappers->timer,
                   LIST_EMPTY(&wrappers->descents) ? USEC_NEVER : clock_now_usec() + STEP_USEC);
    return 0;
}

void wrappers_stop(struct wrappers *wrappers, int pid, int signo, struct ranks *reached) {
    AUTO_FREE char *program = program_of(pid);
    struct descent *descent = must_alloc(1, sizeof *descent);
    descent->signo = signo;
    LIST_INSERT_HEAD(&wrappers->descents, descent, link);
    if (!is_shell(program) || !add_targets(descent, pid, 0, 0, false)) {
        kill(pid, signo);
        kill(pid, SIGCONT);
    }
    for (const struct target *target = descent->targets; target < descent->targets + descent->count;
         target++) {
        if (target->is_paused)
            kill(target->pid, SIGSTOP);
        if (target->depth > 0)
            ranks_add(reached, (unsigned)target->pid);
    }
    if (advance(descent))
        descent_free(descent);
    else
        loop_arm_timer(wrappers->timer, clock_now_usec() + STEP_USEC);
}

void wrappers_notify(int pid, int signo) {
    AUTO_FREE char *program = program_of(pid);
    struct descent descent = {.signo = signo};
    if (is_shell(program))
        add_targets(&descent, pid, 0, 0, false);
    bool is_taken = false;
    for (const struct target *target = descent.targets; target < descent.targets + descent.count; target++) {
        struct process_status status;
        if (!target->is_paused && process_read_status(target->pid, &status) &&
            signal_mask_has(status.handled_signals, signo))
            is_taken |= kill(target->pid, signo) == 0;
    }
    if (!is_taken)
        kill(pid, signo);
    free(descent.targets);
}

int wrappers_new(sd_event *loop, struct wrappers **ret) {
    AUTO_FREE struct wrappers *wrappers = must_alloc(1, sizeof *wrappers);
    int r = loop_add_timer(loop, PRIORITY_DEADLINES, on_timer, wrappers, &wrappers->timer);
    if (r >= 0)
        *ret = take_pointer(&wrappers);
    return r;
}

void wrappers_cancel(struct wrappers *wrappers) {
    for (struct descent *each = LIST_FIRST(&wrappers->descents), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        descent_free(each);
    }
}

void wrappers_free(struct wrappers *wrappers) {
    if (!wrappers)
        return;
    wrappers_cancel(wrappers);
    loop_remove(&wrappers->timer);
    free(wrappers);
}
