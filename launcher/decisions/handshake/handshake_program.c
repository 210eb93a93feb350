/* NCCL has given wrong data with the job's settings, and right data with others. The program has been let go
 * since it may change them itself. If its guards tell that it has not, its results cannot be trusted. */
#include "common/exit_status.h"
#include "launcher/decisions/handshake/handshake_state.h"
#include "launcher/decisions/handshake/workaround.h"

static bool are_unchanged(const struct handshake_member *member, json_t *variables) {
    AUTO_JSON *steering = json_object();
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (variables, name, value)
        if (handshake_variable_steers_nccl(name))
            json_object_set(steering, name, value);
    return json_equal(steering, json_object_get(member->arrival, "variables"));
}

static struct cause *unchanged_cause(const struct nccl_finding *finding) {
    struct cause *cause = cause_new(CAUSE_DEVICE, STATUS_UNAVAILABLE,
                                    "the program uses NCCL with the settings that gave wrong data");
    AUTO_FREE char *settings = workaround_spell(finding->workaround);
    json_object_set_new(cause->facts, "damaged", json_true());
    buffer_printf(&cause->remedy,
                  "Do not trust what it has computed. Export %s,\n"
                  "and have the machine checked, its PCI ACS and IOMMU settings first.\n",
                  settings);
    return cause;
}

struct cause *handshake_watch_program(struct handshake *handshake, const struct event *event,
                                      struct actions *actions) {
    if (!handshake->passed || !handshake->finding.is_damaged || event->kind != EVENT_GUARD_MESSAGE ||
        event->rank >= handshake->size)
        return NULL;
    struct handshake_member *member = &handshake->members[event->rank];
    if (message_is(event->message, "hello"))
        actions_send(actions, ACTION_SEND_TO_GUARD, event->rank, json_pack("{ss}", "type", "nccl-question"));
    if (!message_is(event->message, "nccl-variables") || member->has_kept_variables ||
        !are_unchanged(member, json_object_get(event->message->body, "variables")))
        return NULL;
    member->has_kept_variables = true;
    /* A change on any rank may be the one that matters. */
    if (++handshake->kept_count < handshake->size)
        return NULL;
    AUTO_CAUSE *cause = unchanged_cause(&handshake->finding);
    if (handshake->settings->guard == GUARD_ON)
        return take_pointer(&cause);
    actions_publish(actions, cause_to_notice(cause, "warning"));
    return NULL;
}
