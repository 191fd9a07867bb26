/* The options of a handle or a URL. A message names the option and never its value. */
#include "base/bytes.h"
#include "base/random.h"
#include "base/secret_file.h"
#include "base/text.h"
#include "client/common/url.h"
#include "iscsi/chap.h"
#include "rdma/select.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define TIMEOUT_DEFAULT_NS (30 * SECOND_NS)
#define TIMEOUT_MIN_NS (100 * MILLISECOND_NS)
#define TIMEOUT_MAX_SECONDS 86400
#define INITIATOR_NAME_DEFAULT "iqn.2026-12.invalid.penstock:client"
#define HOST_NQN_DEFAULT "nqn.2026-12.invalid.penstock:client"

struct option_kind {
    const char *name;
    bool (*set)(void *field, const char *value, struct error *error);
    size_t field_offset;
    enum option_use use;
};

static bool set_word(void *field, const char *value, struct error *error) {
    if (strlen(value) >= URL_WORD_BYTES)
        return fail(error, EINVAL, "it is longer than %d bytes", URL_WORD_BYTES - 1);
    return text_copy(field, URL_WORD_BYTES, value);
}

static bool set_host_name(void *field, const char *value, struct error *error) {
    if (!*value || strlen(value) > URL_NAME_BYTES_MAX)
        return fail(error, EINVAL, "a name has 1 to %d bytes", URL_NAME_BYTES_MAX);
    return set_word(field, value, error);
}

static bool set_word_from_file(void *field, const char *path, struct error *error) {
    struct secret_file file;
    bool is_set = false;
    enum secret_file_result result = secret_file_read(&file, path, SECRET_ON_FIRST_LINE, error);
    if (result == SECRET_FILE_GOOD)
        is_set = set_word(field, file.secret, error);
    else if (result != SECRET_FILE_UNOPENED)
        fail(error, EINVAL, "%s must hold the secret as one line of UTF-8", path);
    explicit_bzero(&file, sizeof file);
    return is_set;
}

static bool set_secret_file(void *field, const char *path, struct error *error) {
    struct client_options *options = field;
    options->secret_is_in_file = true;
    return set_word_from_file(options->secret, path, error);
}

static bool set_target_secret_file(void *field, const char *path, struct error *error) {
    struct client_options *options = field;
    options->target_secret_is_in_file = true;
    return set_word_from_file(options->target_secret, path, error);
}

static int find_choice(const char *value, const char *const *choices, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcasecmp(value, choices[i]) == 0)
            return (int)i;
    return -1;
}

static bool set_switch(void *field, const char *value, struct error *error) {
    static const char *const words[] = {"off",    "on",    "no",   "yes", "none",
                                        "crc32c", "false", "true", "0",   "1"};
    int choice = find_choice(value, words, array_length(words));
    if (choice < 0)
        return fail(error, EINVAL, "use on or off");
    *(bool *)field = choice % 2;
    return true;
}

/* By hand, because strtod follows the calling program's locale. */
static bool set_timeout(void *field, const char *value, struct error *error) {
    uint64_t timeout_ns = 0;
    for (; *value >= '0' && *value <= '9' && timeout_ns <= TIMEOUT_MAX_SECONDS * SECOND_NS; value++)
        timeout_ns = timeout_ns * 10 + (uint64_t)(*value - '0') * SECOND_NS;
    value += *value == '.';
    for (uint64_t unit_ns = SECOND_NS / 10; *value >= '0' && *value <= '9'; unit_ns /= 10)
        timeout_ns += (uint64_t)(*value++ - '0') * unit_ns;
    if (*value || timeout_ns < TIMEOUT_MIN_NS || timeout_ns > TIMEOUT_MAX_SECONDS * SECOND_NS)
        return fail(error, EINVAL, "use 0.1 to %d seconds", TIMEOUT_MAX_SECONDS);
    *(uint64_t *)field = timeout_ns;
    return true;
}

static bool set_rdma(void *field, const char *value, struct error *error) {
    return rdma_parse_mode(&(struct rdma_options){0}, value, error) &&
           text_copy(field, URL_CHOICE_BYTES, value);
}

static bool set_rdma_profile(void *field, const char *value, struct error *error) {
    return rdma_parse_profile(&(struct rdma_options){0}, value, error) &&
           text_copy(field, URL_CHOICE_BYTES, value);
}

static bool set_port_id(void *field, const char *value, struct error *error) {
    uint8_t id[URL_PORT_ID_BYTES];
    if (strlen(value) != 2 * sizeof id || !OPENSSL_hexstr2buf_ex(id, sizeof id, NULL, value, '\0'))
        return fail(error, EINVAL, "use 32 hex digits");
    memcpy(field, id, sizeof id);
    return true;
}

/* A UUID, as in /etc/nvme/hostid. A target may refuse one that is all zeros. */
static bool set_host_id(void *field, const char *value, struct error *error) {
    uint8_t id[URL_PORT_ID_BYTES];
    size_t id_bytes = 0;
    if (!OPENSSL_hexstr2buf_ex(id, sizeof id, &id_bytes, value, '-') || id_bytes != sizeof id ||
        is_all_zero(id, sizeof id))
        return fail(error, EINVAL, "use a UUID, or 32 hex digits, that is not all zeros");
    memcpy(field, id, sizeof id);
    return true;
}

static bool set_chap_algorithm(void *field, const char *value, struct error *error) {
    static const char *const names[] = {"md5", "sha1", "sha256", "sha3-256"};
    int choice = find_choice(value, names, array_length(names));
    if (choice < 0)
        return fail(error, EINVAL, "use md5, sha1, sha256 or sha3-256");
    *(unsigned *)field = CHAP_MD5 + (unsigned)choice;
    return true;
}

static bool set_nfs_transport(void *field, const char *value, struct error *error) {
    static const char *const names[] = {"tcp", "rdma"};
    int choice = find_choice(value, names, array_length(names));
    if (choice < 0)
        return fail(error, EINVAL, "use rdma or tcp");
    *(bool *)field = choice;
    return true;
}

static bool set_nfs_version(void *field, const char *value, struct error *error) {
    static const char *const names[] = {"3", "4", "4.1", "4.2"};
    static const unsigned numbers[] = {3, 4, 41, 42};
    int choice = find_choice(value, names, array_length(names));
    if (choice < 0)
        return fail(error, EINVAL, "use 3, 4, 4.1 or 4.2");
    *(unsigned *)field = numbers[choice];
    return true;
}

static bool set_port(void *field, const char *value, struct error *error) {
    uint64_t port;
    if (!parse_number(value, UINT16_MAX, &port) || !port)
        return fail(error, EINVAL, "use a port from 1 to 65535");
    *(uint16_t *)field = (uint16_t)port;
    return true;
}

static bool set_source_address(void *field, const char *value, struct error *error) {
    struct origin *origin = field;
    struct address source;
    if (!address_parse(&source, value, 0) || address_port(&source) || address_is_wildcard(&source))
        return fail(error, EINVAL, "use one IP address of this machine, in numbers, with no port");
    origin->source = source;
    origin->has_source = true;
    return true;
}

static bool set_traffic_class(void *field, const char *value, struct error *error) {
    struct origin *origin = field;
    uint64_t traffic_class;
    if (!parse_number(value, UINT8_MAX, &traffic_class))
        return fail(error, EINVAL, "use a number from 0 to 255, which is the DSCP times 4");
    origin->traffic_class = (uint8_t)traffic_class;
    origin->has_traffic_class = true;
    return true;
}

static bool set_create(void *field, const char *value, struct error *error) {
    struct client_options *options = field;
    if (!parse_size(value, &options->create_bytes))
        return fail(error, EINVAL, "give the file's length, such as 10G");
    options->create = true;
    return true;
}

#define FIELD(name) offsetof(struct client_options, name)
static const struct option_kind kinds[] = {
    {"timeout", set_timeout, FIELD(timeout_ns), OPTION_IS_PRIVATE},
    {"read_only", set_switch, FIELD(read_only), OPTION_IS_PRIVATE},
    {"interruptible", set_switch, FIELD(interruptible), OPTION_IS_PRIVATE},
    {"rdma", set_rdma, FIELD(rdma), OPTION_REACHES_TARGET},
    {"rdma_profile", set_rdma_profile, FIELD(rdma_profile), OPTION_IS_PRIVATE},
    {"mpa_crc", set_switch, FIELD(mpa_crc), OPTION_IS_PRIVATE},
    {"source_address", set_source_address, FIELD(origin), OPTION_REACHES_TARGET},
    {"traffic_class", set_traffic_class, FIELD(origin), OPTION_IS_PRIVATE},
    {"initiator_name", set_host_name, FIELD(initiator_name), OPTION_REACHES_TARGET},
    {"port_id", set_port_id, FIELD(port_id), OPTION_REACHES_TARGET},
    {"host_nqn", set_host_name, FIELD(host_nqn), OPTION_REACHES_TARGET},
    {"host_id", set_host_id, FIELD(host_id), OPTION_REACHES_TARGET},
    {"keep_alive", set_timeout, FIELD(keep_alive_ns), OPTION_IS_PRIVATE},
    {"header_digest", set_switch, FIELD(header_digest), OPTION_IS_PRIVATE},
    {"data_digest", set_switch, FIELD(data_digest), OPTION_IS_PRIVATE},
    {"user", set_word, FIELD(user), OPTION_IS_PRIVATE},
    {"secret", set_word, FIELD(secret), OPTION_IS_PRIVATE},
    {"secret_file", set_secret_file, 0, OPTION_REACHES_TARGET},
    {"target_user", set_word, FIELD(target_user), OPTION_CHECKS_TARGET},
    {"target_secret", set_word, FIELD(target_secret), OPTION_IS_PRIVATE},
    /* As libiscsi's URLs spell it. */
    {"target_password", set_word, FIELD(target_secret), OPTION_IS_PRIVATE},
    {"target_secret_file", set_target_secret_file, 0, OPTION_CHECKS_TARGET},
    {"chap_algorithm", set_chap_algorithm, FIELD(chap_algorithm), OPTION_REACHES_TARGET},
    {"proto", set_nfs_transport, FIELD(nfs_rdma), OPTION_IS_PRIVATE},
    {"version", set_nfs_version, FIELD(nfs_version), OPTION_REACHES_TARGET},
    {"nfsport", set_port, FIELD(nfs_port), OPTION_IS_PRIVATE},
    {"mountport", set_port, FIELD(mount_port), OPTION_REACHES_TARGET},
    {"create", set_create, 0, OPTION_IS_PRIVATE},
};

/* Any letter case, and '-' for '_'. */
static const struct option_kind *find_kind(const char *name, size_t name_bytes) {
    char plain[32];
    if (name_bytes >= sizeof plain)
        return NULL;
    for (size_t i = 0; i < name_bytes; i++)
        plain[i] = (char)(name[i] == '-' ? '_' : name[i]);
    plain[name_bytes] = '\0';
    for (size_t i = 0; i < array_length(kinds); i++)
        if (strcasecmp(plain, kinds[i].name) == 0)
            return &kinds[i];
    return NULL;
}

bool client_options_has(const char *name, size_t name_bytes) {
    return find_kind(name, name_bytes) != NULL;
}

enum option_use client_option_use(const char *name) {
    return find_kind(name, strlen(name))->use;
}

static bool fail_with_names(const char *name, struct error *error) {
    char names[384] = "";
    for (size_t i = 0, used_bytes = 0; i < array_length(kinds); i++)
        used_bytes += (size_t)snprintf(names + used_bytes, sizeof names - used_bytes, "%s%s",
                                       i ? ", " : "", kinds[i].name);
    return fail(error, EINVAL, "unknown option '%.40s': use one of %s", name, names);
}

bool client_options_set(struct client_options *options, const char *name, const char *value,
                        struct error *error) {
    const struct option_kind *kind = find_kind(name, strlen(name));
    if (!kind)
        return fail_with_names(name, error);
    struct error cause;
    return kind->set((char *)options + kind->field_offset, value, &cause) ||
           fail(error, cause.code, "bad value for %s: %s", kind->name, cause.message);
}

void client_options_init(struct client_options *options) {
    *options = (struct client_options){
        .timeout_ns = TIMEOUT_DEFAULT_NS,
        .mpa_crc = true,
        .initiator_name = INITIATOR_NAME_DEFAULT,
        .host_nqn = HOST_NQN_DEFAULT,
    };
    random_secret(options->host_id, sizeof options->host_id);
    random_secret(options->port_id, sizeof options->port_id);
}
