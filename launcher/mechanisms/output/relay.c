#include "launcher/mechanisms/output/relay.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/decisions/plan/rank_setup.h"
#include "launcher/mechanisms/output/rank_output.h"
#include "launcher/mechanisms/output/stream_pipe.h"

#define FOLDED_JOB_BYTES ((size_t)64 << 20)
#define FOLDED_RANK_MAX_BYTES ((size_t)8 << 20)

struct relay {
    sd_event *loop;
    const struct plan *plan;
    const struct log_tree *tree;
    struct event_sink sink;
    struct outlets outlets;
    struct rank_output *ranks;
    unsigned open_count;    /* Ranks of this attempt. */
    uint64_t earlier_bytes; /* The output of the attempts before it. */
    int filtered_fds[STREAM_COUNT];
    int wake_fd;
    sd_event_source *wake_source;
    sd_event_source *timer;
    uint64_t fold_deadline_usec; /* No later than any fold's. */
    uint64_t armed_usec;
    bool is_blocked; /* Some rank may be waiting for its output to be taken. */
};

static void deliver(struct relay *relay, struct event event) {
    relay->sink.deliver(relay->sink.context, event);
}

static void note_fold(struct relay *relay, const struct rank_output *rank) {
    relay->fold_deadline_usec = usec_earlier(relay->fold_deadline_usec, fold_deadline(&rank->fold));
}

/* Returns whether the tap is paused. */
static bool pace(struct tap *tap) {
    /* The rank's next write then fails, as it would for a plain program before `| head`. */
    if (tap->outlet && tap->outlet->error == EPIPE)
        tap_close(tap);
    if (!tap->source || !tap->outlet)
        return false;
    bool must_wait = tap->outlet->is_full || console_is_full(tap->console_source);
    if (must_wait != tap->is_paused)
        sd_event_source_set_enabled(tap->source, must_wait ? SD_EVENT_OFF : SD_EVENT_ON);
    tap->is_paused = must_wait;
    return must_wait;
}

/* Returns whether the reader has just gone. */
static bool review_outlet(struct relay *relay, struct outlet *outlet) {
    bool was_full = outlet->is_full;
    outlet->is_full = writer_is_full(outlet->writer);
    if (was_full && !outlet->is_full)
        console_restart_waits(outlet->console, clock_now_usec());
    int error = outlet->error == 0 ? writer_error(outlet->writer) : 0;
    if (error == 0)
        return false;
    outlet->error = error;
    if (error == EPIPE)
        deliver(relay, (struct event){.kind = EVENT_OUTPUT_CLOSED});
    else
        outlets_warn(&relay->outlets, "the ranks' output, so some is lost", error);
    return error == EPIPE;
}

/* Brings back-pressure and the timer up to date. `active` is the tap that was just read, if any. */
static void settle(struct relay *relay, struct tap *active) {
    bool is_blocked = false, paces_all = relay->is_blocked;
    uint64_t deadline = relay->fold_deadline_usec;
    for (struct outlet *outlet = relay->outlets.items; outlet < relay->outlets.items + relay->outlets.count;
         outlet++) {
        paces_all = review_outlet(relay, outlet) || paces_all;
        is_blocked = is_blocked || outlet->is_full;
        if (!outlet->is_full)
            deadline = usec_earlier(deadline, console_deadline(outlet->console));
    }
    if (active)
        is_blocked = pace(active) || is_blocked;
    for (unsigned i = 0; paces_all && i < relay->open_count * STREAM_COUNT; i++)
        is_blocked = pace(&relay->ranks[i / STREAM_COUNT].taps[i % STREAM_COUNT]) || is_blocked;
    if (is_blocked != relay->is_blocked)
        deliver(relay, (struct event){.kind = is_blocked ? EVENT_OUTPUT_BLOCKED : EVENT_OUTPUT_FLOWING});
    relay->is_blocked = is_blocked;
    if (deadline != relay->armed_usec)
        loop_arm_timer(relay->timer, deadline);
    relay->armed_usec = deadline;
}

static int on_readable(UNUSED sd_event_source *source, UNUSED int fd, UNUSED uint32_t events, void *context) {
    struct tap *tap = context;
    tap_read(tap);
    note_fold(tap->rank->relay, tap->rank);
    settle(tap->rank->relay, tap);
    return 0;
}

static int on_wake(UNUSED sd_event_source *source, int fd, UNUSED uint32_t events, void *context) {
    eventfd_t count = 0;
    eventfd_read(fd, &count);
    settle(context, NULL);
    return 0;
}

static int on_timer(UNUSED sd_event_source *source, UNUSED uint64_t usec, void *context) {
    struct relay *relay = context;
    uint64_t now_usec = clock_now_usec();
    relay->fold_deadline_usec = relay->armed_usec = USEC_NEVER;
    for (struct rank_output *rank = relay->ranks; rank < relay->ranks + relay->open_count; rank++) {
        if (rank_output_tick(rank, now_usec)) {
            AUTO_JSON *evidence = fold_evidence(&rank->fold);
            deliver(relay, (struct event){.kind = EVENT_RANK_STDERR,
                                          .rank = relay->plan->first_rank + rank->local_rank,
                                          .evidence = evidence});
        }
        note_fold(relay, rank);
    }
    for (unsigned i = 0; i < relay->outlets.count; i++)
        if (!relay->outlets.items[i].is_full)
            console_tick(relay->outlets.items[i].console, now_usec);
    settle(relay, NULL);
    return 0;
}

int relay_new(sd_event *loop, const struct plan *plan, const struct log_tree *tree, struct event_sink sink,
              struct relay **ret) {
    struct relay *relay = must_alloc(1, sizeof *relay);
    *relay = (struct relay){.loop = loop,
                            .plan = plan,
                            .tree = tree,
                            .sink = sink,
                            .ranks = must_alloc(plan->local_size, sizeof *relay->ranks),
                            .filtered_fds = {-1, -1},
                            .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                            .fold_deadline_usec = USEC_NEVER,
                            .armed_usec = USEC_NEVER};
    int r = relay->wake_fd < 0 ? -errno : outlets_open(&relay->outlets, relay->wake_fd);
    if (r >= 0)
        r = loop_add_reader(loop, relay->wake_fd, PRIORITY_MESSAGES, on_wake, relay, &relay->wake_source);
    if (r >= 0)
        r = loop_add_timer(loop, PRIORITY_OUTPUT, on_timer, relay, &relay->timer);
    if (r < 0) {
        relay_free(relay);
        return r;
    }
    *ret = relay;
    return 0;
}

static void open_files(struct relay *relay, struct tap *tap, unsigned attempt, struct stream_route route) {
    static const char *const names[] = {"stdout.log", "stderr.log"};
    static const char *const filtered_names[] = {"filtered_stdout.log", "filtered_stderr.log"};
    tap->file.filters = &relay->plan->settings->duplicate_filters[tap->stream];
    if (tap->file.filters->count > 0 && relay->filtered_fds[tap->stream] < 0) {
        AUTO_FREE char *path = log_tree_attempt_file(relay->tree, attempt, filtered_names[tap->stream]);
        relay->filtered_fds[tap->stream] = log_file_open(path);
    }
    if (!route.to_file)
        return;
    AUTO_FREE char *path =
        log_tree_rank_file(relay->tree, attempt, tap->rank->local_rank, names[tap->stream]);
    tap->file.fd = log_file_open(path);
    if (tap->file.fd < 0)
        outlets_warn(&relay->outlets, "a rank's file in the log directory", -tap->file.fd);
    if (route.to_console) {
        tap->file.prefix = rank_line_prefix(relay->plan, tap->rank->local_rank);
        tap->file.filtered_fd = relay->filtered_fds[tap->stream];
    }
}

static bool is_input_live(void) {
    struct stat input;
    return isatty(STDIN_FILENO) ||
           (fstat(STDIN_FILENO, &input) == 0 && (S_ISFIFO(input.st_mode) || S_ISSOCK(input.st_mode)));
}

static int open_tap(struct relay *relay, struct tap *tap, unsigned attempt, int *ret_fd) {
    struct stream_route route = rank_route(relay->plan, tap->rank->local_rank, tap->stream);
    open_files(relay, tap, attempt, route);
    if (route.to_console) {
        tap->outlet = outlets_for(&relay->outlets, tap->stream);
        bool may_ask = tap->rank->local_rank == 0 && is_input_live();
        tap->console_source =
            console_add_source(tap->outlet->console, tap->rank->local_rank, may_ask, tap->file.prefix);
    }
    bool sees_terminal = route.to_console && !route.to_file && tap->outlet->is_terminal;
    int r = stream_pipe_open(sees_terminal ? tap->outlet->fd : -1, &tap->fd, ret_fd);
    return r < 0 ? r : loop_add_reader(relay->loop, tap->fd, PRIORITY_OUTPUT, on_readable, tap, &tap->source);
}

uint64_t relay_count_output(const struct relay *relay) {
    uint64_t total = relay->earlier_bytes;
    for (unsigned rank = 0; rank < relay->open_count; rank++)
        total += rank_output_count(&relay->ranks[rank]);
    return total;
}

static void forget_ranks(struct relay *relay) {
    relay->earlier_bytes = relay_count_output(relay);
    for (unsigned rank = 0; rank < relay->open_count; rank++)
        rank_output_free(&relay->ranks[rank]);
    for (enum stream stream = 0; stream < STREAM_COUNT; stream++)
        close_fd(&relay->filtered_fds[stream]);
    relay->open_count = 0;
}

int relay_open_rank(struct relay *relay, unsigned attempt, unsigned local_rank, int ret_fds[STREAM_COUNT]) {
    struct rank_output *rank = &relay->ranks[local_rank];
    size_t share = FOLDED_JOB_BYTES / relay->plan->local_size;
    *rank = (struct rank_output){.relay = relay,
                                 .outlets = &relay->outlets,
                                 .local_rank = local_rank,
                                 .fold.held_max_bytes =
                                     share < FOLDED_RANK_MAX_BYTES ? share : FOLDED_RANK_MAX_BYTES};
    for (enum stream stream = 0; stream < STREAM_COUNT; stream++)
        rank->taps[stream] =
            (struct tap){.rank = rank, .stream = stream, .fd = -1, .file = {.fd = -1, .filtered_fd = -1}};
    relay->open_count = local_rank + 1;
    /* A new attempt has to be told again that the output is blocked. */
    if (local_rank == 0 && relay->is_blocked) {
        relay->is_blocked = false;
        eventfd_write(relay->wake_fd, 1);
    }
    int r = open_tap(relay, &rank->taps[STREAM_OUT], attempt, &ret_fds[STREAM_OUT]);
    return r < 0 ? r : open_tap(relay, &rank->taps[STREAM_ERR], attempt, &ret_fds[STREAM_ERR]);
}

json_t *relay_drain_rank(struct relay *relay, unsigned local_rank) {
    struct rank_output *rank = &relay->ranks[local_rank];
    const struct outlet *outlet = rank->taps[STREAM_ERR].outlet;
    rank_output_drain(rank);
    note_fold(relay, rank);
    settle(relay, NULL);
    json_t *evidence = fold_evidence(&rank->fold);
    /* The rank then had nowhere to say that a broken pipe ended it. */
    if (outlet && outlet->error == EPIPE)
        json_object_set_new(evidence, "stderr_closed", json_true());
    return evidence;
}

void relay_expect_death(struct relay *relay, unsigned rank) {
    relay->ranks[rank].fold.is_fatal = true;
}

void relay_fold(struct relay *relay) {
    for (unsigned rank = 0; rank < relay->open_count; rank++)
        relay->ranks[rank].fold.is_final = true;
}

bool relay_get_log(struct relay *relay, unsigned local_rank, struct buffer *out) {
    if (local_rank >= relay->open_count)
        return false;
    struct rank_output *rank = &relay->ranks[local_rank];
    rank_output_drain(rank);
    rank_output_release(rank, clock_now_usec());
    rank_output_add_log(rank, out);
    return rank->fold.held.size > 0;
}

void relay_end_attempt(struct relay *relay, bool keep_folded) {
    uint64_t now_usec = clock_now_usec();
    for (struct rank_output *rank = relay->ranks; rank < relay->ranks + relay->open_count; rank++) {
        rank_output_drain(rank);
        rank->fold.is_final = keep_folded;
        rank_output_release(rank, now_usec);
    }
    for (unsigned i = 0; i < relay->outlets.count; i++)
        console_close_sources(relay->outlets.items[i].console, now_usec);
    forget_ranks(relay);
}

void relay_say(struct relay *relay, const char *text) {
    outlets_say(&relay->outlets, text);
}

bool relay_say_at(struct relay *relay, const char *path, const char *text) {
    return outlets_say_at(&relay->outlets, path, text);
}

void relay_copy_window_size(struct relay *relay) {
    for (unsigned i = 0; i < relay->open_count * STREAM_COUNT; i++) {
        struct tap *tap = &relay->ranks[i / STREAM_COUNT].taps[i % STREAM_COUNT];
        if (tap->fd >= 0 && tap->outlet && tap->outlet->is_terminal)
            stream_pipe_copy_size(tap->outlet->fd, tap->fd);
    }
}

bool relay_is_flushed(struct relay *relay) {
    for (unsigned i = 0; i < relay->outlets.count; i++)
        if (!writer_is_idle(relay->outlets.items[i].writer))
            return false;
    return true;
}

bool relay_finish_output(UNUSED struct relay *relay) {
    return true;
}

const char *relay_loss(UNUSED const struct relay *relay) {
    return NULL;
}

bool relay_is_stuck(UNUSED struct relay *relay) {
    return false;
}

void relay_free(struct relay *relay) {
    if (!relay)
        return;
    forget_ranks(relay);
    loop_remove(&relay->timer);
    loop_remove(&relay->wake_source);
    outlets_close(&relay->outlets);
    close_fd(&relay->wake_fd);
    free(relay->ranks);
    free(relay);
}
