/* Reads STANDIN_FAULTS, and keeps the logs of calls and breaches in STANDIN_LOGS. */
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "tests/standins/standin.h"

#define WORD_BYTES 64
#define CALLS_MAX 64
/* Polls would fill the disk. */
#define LOGGED_REPEATS_MAX 200

static const char *who(void) {
    const char *rank = getenv("RANK");
    return rank ? rank : "launcher";
}

static void log_line(const char *name, const char *text) {
    const char *directory = getenv("STANDIN_LOGS");
    if (!directory)
        return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (fd < 0)
        return;
    dprintf(fd, "%s %s\n", who(), text);
    close(fd);
}

static PRINTF_LIKE(1, 0) void log_breach(const char *format, va_list arguments) {
    char text[512];
    vsnprintf(text, sizeof text, format, arguments);
    log_line("breaches", text);
    dprintf(STDERR_FILENO, "stand-in breach: %s\n", text);
}

static _Noreturn void die_of(int signal_number) {
    /* Neither a core file nor a sanitizer's report. */
    prctl(PR_SET_DUMPABLE, 0);
    signal(signal_number, SIG_DFL);
    raise(signal_number);
    abort();
}

unsigned breach(unsigned result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_breach(format, arguments);
    va_end(arguments);
    return result;
}

void fatal_breach(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_breach(format, arguments);
    va_end(arguments);
    die_of(SIGABRT);
}

/* Cuts each !VARIABLE off the action, and tells whether one of them is set. */
static bool is_lifted(char *action) {
    bool lifted = false;
    for (char *mark; (mark = strrchr(action, '!'));) {
        *mark = '\0';
        char *wanted = strchr(mark + 1, '=');
        if (wanted)
            *wanted++ = '\0';
        const char *value = getenv(mark + 1);
        lifted = lifted || (value && (wanted ? strcmp(value, wanted) == 0 : strcmp(value, "0") != 0));
    }
    return lifted;
}

/* Finds the last rule WHO:NAME[#N]=ACTION[!VARIABLE[=VALUE]]... for this process and this occurrence. */
static bool find_action(const char *name, unsigned occurrence, char action[WORD_BYTES]) {
    const char *rules = getenv("STANDIN_FAULTS");
    bool found = false;
    while (rules && *(rules += strspn(rules, " "))) {
        char target[WORD_BYTES];
        char call[WORD_BYTES];
        char value[WORD_BYTES];
        int used = 0;
        if (sscanf(rules, "%63[^: ]:%63[^= ]=%63s%n", target, call, value, &used) != 3)
            fatal_breach("cannot read STANDIN_FAULTS at '%s'", rules);
        rules += used;
        char *only = strchr(call, '#');
        if (only)
            *only++ = '\0';
        bool mine = strcmp(target, who()) == 0 || (strcmp(target, "*") == 0 && getenv("RANK"));
        if (mine && strcmp(call, name) == 0 && (!only || strtoul(only, NULL, 10) == occurrence) &&
            !is_lifted(value)) {
            memcpy(action, value, WORD_BYTES);
            found = true;
        }
    }
    return found;
}

static unsigned count_call(const char *call) {
    static struct {
        const char *name;
        unsigned count;
    } calls[CALLS_MAX];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    size_t at = 0;
    while (at < CALLS_MAX - 1 && calls[at].name && strcmp(calls[at].name, call) != 0)
        at++;
    calls[at].name = call;
    unsigned count = ++calls[at].count;
    pthread_mutex_unlock(&lock);
    return count;
}

/* Whether the action is the word followed by an optional number. */
static bool is_action(const char *action, const char *word, unsigned long *number) {
    if (strncmp(action, word, strlen(word)) != 0)
        return false;
    char *end = NULL;
    *number = strtoul(action + strlen(word), &end, 10);
    return *end == '\0';
}

struct fault fault_at(const char *call) {
    unsigned occurrence = count_call(call);
    if (occurrence <= LOGGED_REPEATS_MAX)
        log_line("calls", call);
    char action[WORD_BYTES];
    unsigned long number = 0;
    if (!find_action(call, occurrence, action))
        return (struct fault){0};
    if (is_action(action, "", &number))
        return (struct fault){.error = (unsigned)number};
    if (is_action(action, "late", &number))
        return (struct fault){.late_error = (unsigned)number};
    if (is_action(action, "flip", &number))
        return (struct fault){.flip = true, .flip_offset = number};
    if (is_action(action, "slow", &number)) {
        usleep((useconds_t)number * 1000);
        return (struct fault){0};
    }
    if (strcmp(action, "stall") == 0)
        return (struct fault){.stall = true};
    if (strcmp(action, "crash") == 0)
        die_of(SIGSEGV);
    if (strcmp(action, "hang") != 0)
        fatal_breach("STANDIN_FAULTS has the unknown action '%s'", action);
    for (;;)
        pause();
}

bool fault_is_absent(const char *call) {
    char action[WORD_BYTES];
    return find_action(call, 0, action) && strcmp(action, "absent") == 0;
}

long fault_setting(const char *name, long fallback) {
    char action[WORD_BYTES];
    return find_action(name, 0, action) ? strtol(action, NULL, 10) : fallback;
}

void fault_flip(const struct fault *fault, void *bytes, size_t size) {
    if (fault->flip && size > 0)
        ((unsigned char *)bytes)[fault->flip_offset % size] ^= 1U;
}
