/* Carries the ranks' output to gpurun's own, no faster than its reader takes it.
 *
 * It delivers EVENT_RANK_STDERR and the EVENT_OUTPUT_* events. Ranks here are local ranks. */
#pragma once

#include "launcher/decisions/job/event.h"
#include "launcher/mechanisms/loop.h"
#include "launcher/mechanisms/output/log_tree.h"

struct relay;

/* These two return 0 or a negative errno. */
int relay_new(sd_event *loop, const struct plan *plan, const struct log_tree *tree, struct event_sink sink,
              struct relay **ret);
/* The caller gives the descriptors to the rank and closes them. */
int relay_open_rank(struct relay *relay, unsigned attempt, unsigned local_rank, int ret_fds[STREAM_COUNT]);

/* Reads all that a rank has written so far, and returns the evidence in it. */
json_t *relay_drain_rank(struct relay *relay, unsigned local_rank);
/* All bytes that the ranks have written to their standard output and error so far, those still in the pipes
 * included. It only grows. */
uint64_t relay_count_output(const struct relay *relay);
/* The rank's next traceback will be its last. */
void relay_expect_death(struct relay *relay, unsigned rank);
void relay_fold(struct relay *relay);
/* For when no process of the attempt is left. Returns whether it is known what became of their output, which
 * matters only if the attempt is not failing anyway. If not, the loop wakes up when that may have changed. */
bool relay_finish_output(struct relay *relay);
/* After that: why some of the output is lost, as in "cannot write standard output: ...", or NULL. */
const char *relay_loss(const struct relay *relay);
/* Passes on the rest of an attempt's output. Without `keep_folded`, what was folded is shown after all. */
void relay_end_attempt(struct relay *relay, bool keep_folded);
/* Appends the end of the rank's output and all that was folded. Returns whether anything was folded. */
bool relay_get_log(struct relay *relay, unsigned local_rank, struct buffer *out);

void relay_say(struct relay *relay, const char *text);
/* If `path` is gpurun's own output, as /dev/stdout is, queues the text there and returns true. */
bool relay_say_at(struct relay *relay, const char *path, const char *text);
void relay_copy_window_size(struct relay *relay);
/* If it is not, the loop wakes up when that may have changed. */
bool relay_is_flushed(struct relay *relay);
/* Whether a thread is still inside a file system, where the kernel may keep it even after the exit. */
bool relay_is_stuck(struct relay *relay);
void relay_free(struct relay *relay);
