#include "http/etcd/head_record.h"

#include <netdb.h>
#include <string.h>

#include "common/text.h"

#define HOST_MAX_BYTES 255
#define PORT_MAX 65535

/* To connect a datagram socket sends nothing, but picks the address. */
static char *source_address(const struct addrinfo *target) {
    AUTO_CLOSE int fd = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct sockaddr_storage own;
    socklen_t size = sizeof own;
    char text[NI_MAXHOST];
    if (fd < 0 || connect(fd, target->ai_addr, target->ai_addrlen) < 0 ||
        getsockname(fd, (struct sockaddr *)&own, &size) < 0 ||
        getnameinfo((struct sockaddr *)&own, size, text, sizeof text, NULL, 0, NI_NUMERICHOST) != 0)
        return NULL;
    bool is_private = text_starts_with(text, "127.") || text_equal(text, "::1") || strchr(text, '%');
    return is_private ? NULL : must_copy(text);
}

/* All nodes reach etcd, so the network that leads there is the likeliest to join them. NULL if etcd is
 * reached over loopback. */
static char *address_towards(const char *host) {
    struct addrinfo *targets = NULL;
    if (getaddrinfo(host, "2379", &(struct addrinfo){.ai_socktype = SOCK_DGRAM}, &targets) != 0)
        return NULL;
    char *address = NULL;
    for (const struct addrinfo *target = targets; target && !address; target = target->ai_next)
        address = source_address(target);
    freeaddrinfo(targets);
    return address;
}

char *head_record_make(const json_t *setup, int port, uint32_t id) {
    const char *chosen = json_get_text(setup, "address", NULL);
    AUTO_FREE char *address =
        chosen ? must_copy(chosen) : address_towards(json_get_text(setup, "etcd_host", ""));
    AUTO_JSON *record = json_pack("{ss so si sI sO?}", "host", json_get_text(setup, "host", ""), "address",
                                  json_from_text(address), "port", port, "id", (json_int_t)id, "identity",
                                  json_object_get(setup, "identity"));
    return json_dumps(record, JSON_COMPACT);
}

json_t *head_record_read(const json_t *setup, const char *text) {
    AUTO_JSON *record = json_loads(text, 0, NULL);
    const char *host = json_get_text(record, "host", "");
    bool is_here = text_equal(host, json_get_text(setup, "host", NULL));
    const char *address = json_get_text(record, "address", is_here ? "127.0.0.1" : host);
    int64_t port = json_get_integer(record, "port", 0);
    AUTO_FREE char *printable = text_one_line(address, HOST_MAX_BYTES);
    if (!*address || !text_equal(address, printable) || port <= 0 || port > PORT_MAX)
        return NULL;
    return json_pack("{ss ss si}", "type", "head", "host", address, "port", (int)port);
}
