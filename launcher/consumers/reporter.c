#include "launcher/consumers/reporter.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/files.h"
#include "common/text.h"
#include "launcher/consumers/annotation.h"
#include "launcher/consumers/announcer.h"
#include "launcher/consumers/archive.h"
#include "launcher/consumers/display.h"
#include "launcher/consumers/junit.h"
#include "launcher/consumers/report_json.h"
#include "launcher/consumers/report_text.h"
#include "launcher/decisions/job/rank_results.h"
#include "launcher/decisions/nodes/nodes.h"

#define LISTED_MAX 100
#define ERROR_FILE_MAX_BYTES ((size_t)16 << 20)

void reporter_init(struct reporter *reporter, const struct launch *launch, struct relay *relay) {
    *reporter = (struct reporter){.launch = launch,
                                  .relay = relay,
                                  .extras = json_pack("{s[] s[] sn}", "warnings", "restarts", "handshake")};
    announcer_set_speaker(launch->announcer, !plan_has_peers(&launch->plan));
}

static void list_extra(struct reporter *reporter, const char *key, json_t *item) {
    json_t *list = json_object_get(reporter->extras, key);
    if (json_array_size(list) == LISTED_MAX)
        json_array_remove(list, 0);
    json_array_append_new(list, item);
}

static void say(struct reporter *reporter, struct buffer *text, enum tone tone) {
    if (text->size == 0)
        return;
    display_dress(text, display_detect(STDERR_FILENO), tone);
    relay_say(reporter->relay, text->data);
}

void reporter_notice(struct reporter *reporter, const json_t *notice) {
    const char *type = json_get_text(notice, "type", "");
    if (text_equal(type, "started"))
        announcer_set_speaker(reporter->launch->announcer, nodes_self(&reporter->launch->plan) == HEAD_NODE);
    announcer_notice(reporter->launch->announcer, notice);
    if (json_get_flag(notice, "is_echo"))
        return;
    if (text_equal(type, "handshake")) {
        json_t *facts = json_deep_copy(notice);
        json_object_del(facts, "type");
        json_object_set_new(reporter->extras, "handshake", facts);
    } else if (text_equal(type, "warning") || text_equal(type, "stall")) {
        list_extra(reporter, "warnings", json_from_text(json_get_text(notice, "headline", "")));
    }
    AUTO_BUFFER text = {0};
    report_text_add_notice(&text, notice);
    say(reporter, &text, display_tone_of(notice));
}

static void warn(struct reporter *reporter, const char *what, const char *path, int error) {
    AUTO_FREE char *headline = format_alloc("cannot write %s %s: %s", what, path, strerror(error));
    AUTO_JSON *notice = json_pack("{ss so}", "type", "warning", "headline", json_from_text(headline));
    reporter_notice(reporter, notice);
}

/* A job that never ran, or was interrupted, has a log only if something was kept off the screen. */
static bool needs_logs(struct reporter *reporter, const struct outcome *outcome) {
    const struct plan *plan = &reporter->launch->plan;
    if (!outcome->cause || outcome->is_quiet)
        return false;
    bool has_run = !plan_has_peers(plan) || outcome->ranks[plan->first_rank].pid != 0;
    bool is_needed =
        has_run && outcome->cause->kind != CAUSE_INTERRUPTED && outcome->cause->kind != CAUSE_START;
    for (unsigned rank = 0; !is_needed && rank < reporter->launch->plan.local_size; rank++) {
        AUTO_BUFFER log = {0};
        is_needed = relay_get_log(reporter->relay, rank, &log);
    }
    return is_needed;
}

static char *write_logs(struct reporter *reporter, const struct outcome *outcome, bool is_last) {
    const struct plan *plan = &reporter->launch->plan;
    AUTO_FREE char *job_directory = archive_open_job(plan->job);
    AUTO_FREE char *directory = is_last || !job_directory
                                    ? take_pointer(&job_directory)
                                    : archive_open_attempt(job_directory, outcome->attempt);
    for (unsigned rank = 0; directory && rank < plan->local_size; rank++) {
        AUTO_BUFFER log = {0};
        relay_get_log(reporter->relay, rank, &log);
        int r = archive_write_log(directory, plan->first_rank + rank, &log);
        if (r < 0) {
            warn(reporter, "the logs in", directory, -r);
            return NULL;
        }
    }
    return take_pointer(&directory);
}

/* What cannot go to a log goes to the screen, so that nothing is lost. */
json_t *reporter_conclude(struct reporter *reporter, const struct outcome *outcome, bool is_last) {
    free(reporter->log_directory);
    reporter->log_directory = needs_logs(reporter, outcome) ? write_logs(reporter, outcome, is_last) : NULL;
    relay_end_attempt(reporter->relay, reporter->log_directory || outcome->is_quiet);
    if (outcome->report)
        return json_incref(outcome->report);
    json_t *report = report_build(&reporter->launch->plan, outcome);
    json_object_update(report, reporter->extras);
    json_object_set_new(report, "log_dir", json_from_text(reporter->log_directory));
    return report;
}

/* Returns the report with this node's logs in the place of the head's, and keeps it with them. */
static json_t *keep_report(const struct reporter *reporter, const json_t *report) {
    json_t *own = json_copy((json_t *)report);
    json_object_set_new(own, "log_dir", json_from_text(reporter->log_directory));
    AUTO_FREE char *path = reporter->log_directory
                               ? archive_report_path(reporter->log_directory, results_list_all_ranks(own))
                               : NULL;
    if (path && report_write(own, path) == 0)
        chmod(path, 0600);
    return own;
}

/* A scheduler's tasks share one standard error, where a line for each host is enough. */
static bool has_voice(const struct reporter *reporter, const struct outcome *outcome) {
    if (outcome->is_quiet || reporter->launch->refusal)
        return false;
    return outcome->is_speaker || outcome->is_withdrawn ||
           reporter->launch->plan.settings->scheduler.local_task == 0;
}

void reporter_close_attempt(struct reporter *reporter, const struct outcome *outcome, const json_t *report) {
    AUTO_JSON *own = keep_report(reporter, report);
    AUTO_BUFFER text = {0};
    if (outcome->is_reforming)
        report_text_add_reforming(&text, own);
    else
        report_text_add_restart(&text, own, outcome->restarts, outcome->max_restarts,
                                usec_to_seconds(outcome->backoff_usec));
    if (has_voice(reporter, outcome))
        say(reporter, &text, TONE_WARNING);
    announcer_set_speaker(reporter->launch->announcer, outcome->is_speaker);
    announcer_restart(reporter->launch->announcer, report);
    list_extra(reporter, "restarts",
               json_from_text(json_get_text(json_object_get(report, "cause"), "headline", "")));
}

/* torchrun passes the culprit's @record file up like this; without one, the cause stands in. */
static void write_error_file(struct reporter *reporter, const struct outcome *outcome, const char *path) {
    const struct cause *cause = outcome->cause;
    AUTO_BUFFER recorded = {0};
    const struct plan *plan = &reporter->launch->plan;
    AUTO_FREE char *rank_file =
        cause->ranks.count == 0 || node_of_rank(plan, cause->ranks.items[0]) != nodes_self(plan)
            ? NULL
            : log_tree_rank_file(&reporter->launch->log_tree, outcome->attempt,
                                 cause->ranks.items[0] - plan->first_rank, "error.json");
    if (rank_file)
        file_read(rank_file, ERROR_FILE_MAX_BYTES, &recorded);
    AUTO_JSON *error = json_loads(buffer_text(&recorded), 0, NULL);
    if (!json_is_object(json_object_get(error, "message"))) {
        AUTO_FREE char *timestamp = format_alloc("%lld", (long long)time(NULL));
        json_decref(error);
        error =
            json_pack("{s{so s{so ss}}}", "message", "message", json_from_text(cause->headline), "extraInfo",
                      "py_callstack", json_from_text(buffer_text(&cause->detail)), "timestamp", timestamp);
    }
    json_object_set_new(json_object_get(error, "message"), "errorCode", json_integer(outcome->exit_code));
    int r = report_write(error, path);
    if (r < 0)
        warn(reporter, "TORCHELASTIC_ERROR_FILE", path, -r);
}

/* What goes to standard output has to queue behind the ranks' last lines. */
static void write_output(struct reporter *reporter, const char *what, const char *path, const char *text) {
    int r = relay_say_at(reporter->relay, path, text) ? 0 : file_replace(path, text, strlen(text));
    if (r < 0)
        warn(reporter, what, path, -r);
}

static void write_report(struct reporter *reporter, const json_t *report, const char *path) {
    AUTO_FREE char *text = report_dump(report);
    if (text)
        write_output(reporter, "the report", path, text);
    else
        warn(reporter, "the report", path, ENOMEM);
}

static void write_junit(struct reporter *reporter, const json_t *report, const char *path) {
    AUTO_BUFFER xml = {0};
    junit_add(&xml, report);
    write_output(reporter, "the JUnit file", path, xml.data);
}

static void annotate(struct reporter *reporter, const json_t *report) {
    AUTO_BUFFER command = {0};
    if (display_detect(STDERR_FILENO).is_github)
        annotation_add(&command, report);
    if (command.size > 0)
        relay_say(reporter->relay, command.data);
}

static void tell_terminal(struct reporter *reporter, const struct outcome *outcome, const json_t *report) {
    const struct plan *plan = &reporter->launch->plan;
    AUTO_BUFFER text = {0};
    /* Nodes that have never met cannot count on each other to tell why. */
    if (outcome->is_speaker || (!plan->membership && !outcome->is_spare))
        report_text_add(&text, report);
    else
        report_text_add_line(&text, report, outcome->report ? node_host(plan, HEAD_NODE) : NULL);
    if (has_voice(reporter, outcome))
        say(reporter, &text, display_tone_of(report));
    if (outcome->is_speaker)
        annotate(reporter, report);
}

/* On a shared file system, the job's own report is there already. */
static bool may_write(const struct outcome *outcome, const char *path) {
    return path && !(outcome->is_spare && access(path, F_OK) == 0);
}

void reporter_finish(struct reporter *reporter, const struct outcome *outcome, const json_t *report) {
    const struct settings *settings = reporter->launch->plan.settings;
    const char *error_path = getenv("TORCHELASTIC_ERROR_FILE");
    AUTO_JSON *own = keep_report(reporter, report);
    tell_terminal(reporter, outcome, own);
    if (may_write(outcome, settings->junit))
        write_junit(reporter, report, settings->junit);
    if (may_write(outcome, settings->report))
        write_report(reporter, report, settings->report);
    announcer_set_speaker(reporter->launch->announcer, outcome->is_speaker);
    if (error_path && *error_path && outcome->cause && outcome->cause->kind != CAUSE_INTERRUPTED)
        write_error_file(reporter, outcome, error_path);
    announcer_finish(reporter->launch->announcer, report);
    log_tree_clean(&reporter->launch->log_tree);
}

void reporter_hurry(UNUSED struct reporter *reporter) {
}

bool reporter_is_done(UNUSED const struct reporter *reporter) {
    return true;
}

void reporter_free(struct reporter *reporter) {
    json_release(&reporter->extras);
    free_pointer(&reporter->log_directory);
}
