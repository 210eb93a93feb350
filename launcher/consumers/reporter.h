/* Hands the job's notices and outcomes to everyone who wants them: the terminal, the kept logs, --report
 * and the error file of a launcher above this one. */
#pragma once

#include "launcher/decisions/job/job.h"
#include "launcher/mechanisms/launch.h"
#include "launcher/mechanisms/output/relay.h"

struct reporter {
    const struct launch *launch;
    struct relay *relay;
    json_t *extras;      /* Members that the notices add to the report. */
    char *log_directory; /* Of the attempt that has ended last, or NULL. */
};

void reporter_init(struct reporter *reporter, const struct launch *launch, struct relay *relay);
void reporter_notice(struct reporter *reporter, const json_t *notice);
/* Ends the attempt's output, and returns the report for one of the two calls below. */
json_t *reporter_conclude(struct reporter *reporter, const struct outcome *outcome, bool is_last);
void reporter_close_attempt(struct reporter *reporter, const struct outcome *outcome, const json_t *report);
void reporter_finish(struct reporter *reporter, const struct outcome *outcome, const json_t *report);
/* gpurun has been told to stop, so slow disks get less time. It may be called again and again. */
void reporter_hurry(struct reporter *reporter);
/* After reporter_finish: whether every file is written or given up, and the announcer has the report. If not,
 * the loop wakes up when that may have changed. */
bool reporter_is_done(const struct reporter *reporter);
void reporter_free(struct reporter *reporter);
