/* The URLs of disks and files, and the options that go with them. No message repeats a secret. */
#pragma once

#include "base/net/address.h"

#include <limits.h>

enum {
    URL_BYTES_MAX = 8192,
    URL_WORD_BYTES = 256,
    URL_CHOICE_BYTES = 16,
    URL_PORT_ID_BYTES = 16,
    URL_NAME_BYTES_MAX = 223, /* of an iSCSI name or an NQN */
    URL_LUN_MAX = 16383,
};

enum url_scheme { URL_ISCSI, URL_ISER, URL_SRP, URL_NFS, URL_NVME_TCP, URL_NVME_RDMA };

/* Set on a handle, and overridden by a URL's ?name=value&name=value. Text is empty when unset. */
struct client_options {
    uint64_t timeout_ns; /* the longest that a request goes unanswered, recovery included */
    char rdma[URL_CHOICE_BYTES], rdma_profile[URL_CHOICE_BYTES];
    bool mpa_crc, read_only, interruptible;
    struct origin origin;

    char initiator_name[URL_WORD_BYTES];
    uint8_t port_id[URL_PORT_ID_BYTES];
    bool header_digest, data_digest;
    char user[URL_WORD_BYTES], secret[URL_WORD_BYTES];
    bool secret_is_in_file, target_secret_is_in_file;
    char target_user[URL_WORD_BYTES], target_secret[URL_WORD_BYTES]; /* for mutual CHAP */
    unsigned chap_algorithm;                                         /* a CHAP_A number, or 0 */

    char host_nqn[URL_WORD_BYTES];
    uint8_t host_id[URL_PORT_ID_BYTES];
    uint64_t keep_alive_ns; /* 0 for the default */

    bool nfs_rdma;        /* proto=rdma */
    unsigned nfs_version; /* as in struct nfs_open_options */
    uint16_t nfs_port, mount_port;
    bool create; /* make the file if it is missing, and extend it to `create_bytes` */
    uint64_t create_bytes;
};

struct url {
    enum url_scheme scheme;
    char host[URL_WORD_BYTES];   /* without brackets */
    uint16_t port;               /* the protocol's default if the URL has none */
    char target[URL_WORD_BYTES]; /* an iSCSI name, an NQN or 16 hex digits; empty for discovery */
    bool has_port, has_lun;
    uint32_t lun;        /* or the NSID */
    char path[PATH_MAX]; /* NFS: "/EXPORT/FILE", decoded; "/" for the server itself */
    struct client_options options;
    char text[2 * URL_WORD_BYTES + 32]; /* for messages: no user, secret or options */
    char query[URL_BYTES_MAX];          /* those of its options that another URL would need too */
};

static inline bool url_is_nvme(const struct url *url) {
    return url->scheme == URL_NVME_TCP || url->scheme == URL_NVME_RDMA;
}

static inline bool url_is_on_rdma(const struct url *url) {
    if (url->scheme == URL_NFS)
        return url->options.nfs_rdma;
    return url->scheme != URL_ISCSI && url->scheme != URL_NVME_TCP;
}

void client_options_init(struct client_options *options);
bool client_options_set(struct client_options *options, const char *name, const char *value,
                        struct error *error);
bool client_options_has(const char *name, size_t name_bytes);

/* Whether an option is repeated in the URLs that discovery and `penstock info` print. */
enum option_use {
    OPTION_IS_PRIVATE,     /* no: it is a secret, or concerns only one handle */
    OPTION_REACHES_TARGET, /* yes: the URL needs it to open the same thing */
    OPTION_CHECKS_TARGET,  /* mutual CHAP: only if files hold both secrets */
};

enum option_use client_option_use(const char *name); /* of a known name */

bool url_parse(struct url *url, const char *text, const struct client_options *defaults,
               struct error *error);

/* Takes the host and port of an iSCSI portal, "HOST[:PORT]", and leaves the rest undefined. */
bool url_parse_portal(struct url *url, const char *portal);

void url_set_port(struct url *url, uint16_t port); /* and its text */

struct whole_url {
    char text[3 * PATH_MAX + 2 * URL_BYTES_MAX];
};

/* The text that opens the same thing again, but for secrets. */
struct whole_url url_whole(const struct url *url);

/* Whether a word from a user is meant as a URL rather than as a file's name. */
bool url_is_meant(const char *text);
