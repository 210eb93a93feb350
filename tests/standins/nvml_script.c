/* Reads what has happened to the GPUs so far. README.md describes the file. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/standins/nvml_standin.h"

static bool read_line(const char *text, nvml_device device, const char *word, struct script_line *ret) {
    char *rest = NULL;
    long slot = strtol(text, &rest, 10);
    if (rest == text || *rest++ != ' ')
        fatal_breach("cannot read the script at '%s'", text);
    if (slot != device->gpu.slot || strncmp(rest, word, strlen(word)) != 0)
        return false;
    ret->value = strtoull(rest + strlen(word), &rest, 0);
    ret->second = strtoull(rest, NULL, 0);
    return true;
}

bool script_next(nvml_device device, const char *word, long *offset, struct script_line *ret) {
    const char *directory = getenv("STANDIN_LOGS");
    char path[PATH_MAX], text[128];
    snprintf(path, sizeof path, "%s/script", directory ? directory : "/nonexistent");
    FILE *script = fopen(path, "re");
    if (!script)
        return false;
    bool found = false;
    fseek(script, *offset, SEEK_SET);
    while (!found && fgets(text, sizeof text, script) && strchr(text, '\n')) {
        *offset += (long)strlen(text);
        found = read_line(text, device, word, ret);
    }
    fclose(script);
    return found;
}

unsigned long long script_value(nvml_device device, const char *word) {
    struct script_line line = {0};
    for (long offset = 0; script_next(device, word, &offset, &line);)
        continue;
    return line.value;
}
