/* Parses URLs, and writes them out again. A mistyped URL can put its secret in any field, so no
 * message here quotes the URL. */
#include "client/common/url.h"

#include "base/net/address.h"
#include "base/text.h"
#include "nvme/dhchap_secret.h"
#include "nvme/protocol.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

enum { ISCSI_PORT = 3260, NFS_TCP_PORT = 2049, NFS_RDMA_PORT = 20049, SRP_GUID_DIGITS = 16 };

static const struct {
    const char *name, *form;
} schemes[] = {
    [URL_ISCSI] = {"iscsi", "iscsi://[USER%SECRET@]HOST[:PORT]/IQN/LUN"},
    [URL_ISER] = {"iser", "iser://[USER%SECRET@]HOST[:PORT]/IQN/LUN"},
    [URL_SRP] = {"srp", "srp://HOST:PORT/GUID/LUN"},
    [URL_NFS] = {"nfs", "nfs://HOST[:PORT]/EXPORT/FILE?proto=rdma|tcp&version=3|4.1|4.2"},
    [URL_NVME_TCP] = {"nvme+tcp", "nvme+tcp://HOST[:PORT]/NQN/NSID"},
    [URL_NVME_RDMA] = {"nvme+rdma", "nvme+rdma://HOST[:PORT]/NQN/NSID"},
};

bool url_is_meant(const char *text) {
    size_t name_bytes = strspn(text, LETTERS_AND_DIGITS "+-");
    if (name_bytes && strncmp(text + name_bytes, "://", 3) == 0)
        return true;
    for (size_t i = 0; i < array_length(schemes); i++)
        if (text[name_bytes] == ':' && name_bytes == strlen(schemes[i].name) &&
            strncasecmp(text, schemes[i].name, name_bytes) == 0)
            return true;
    return false;
}

static bool refuse(const struct url *url, struct error *error, const char *cause) {
    return fail(error, EINVAL, "bad URL: %s; the form is %s", cause, schemes[url->scheme].form);
}

/* In place. A '%' that starts no escape stands for itself. False for an escaped zero byte. */
static bool decode_escapes(char *text) {
    for (const char *from = text; *from; text++) {
        int high = from[0] == '%' ? OPENSSL_hexchar2int((unsigned char)from[1]) : -1;
        int low = high >= 0 ? OPENSSL_hexchar2int((unsigned char)from[2]) : -1;
        if (high == 0 && low == 0)
            return false;
        *text = (char)(low >= 0 ? high << 4 | low : *from);
        from += low >= 0 ? 3 : 1;
    }
    *text = '\0';
    return true;
}

/* A secret may hold '?', '@' and '/'. So the options start at the first '?' that comes before a
 * known name, or else at the first one after the secret. */
static char *cut_options(char *rest) {
    char *mark = strchr(rest, '?');
    while (mark && !client_options_has(mark + 1, strcspn(mark + 1, "=&")))
        mark = strchr(mark + 1, '?');
    if (!mark) {
        char *at = strrchr(rest, '@');
        bool has_secret = at && rest + strcspn(rest, "%") < at;
        mark = strchr(has_secret ? at : rest, '?');
    }
    if (!mark)
        return NULL;
    *mark = '\0';
    return mark + 1;
}

/* Appends to a string. What does not fit is left out. */
static void append_escaped(char *to, size_t capacity_bytes, const char *prefix, const char *text,
                           const char *plain_marks) {
    size_t used_bytes = strlen(to);
    text_copy(to + used_bytes, capacity_bytes - used_bytes, prefix);
    used_bytes += strlen(to + used_bytes);
    text_percent_encode(to + used_bytes, capacity_bytes - used_bytes, text, plain_marks);
}

static void repeat_option(char query[URL_BYTES_MAX], const char *name, const char *value) {
    append_escaped(query, URL_BYTES_MAX, "&", name, ":");
    append_escaped(query, URL_BYTES_MAX, "=", value, ":/");
}

/* After a secret, an unknown name may be the rest of that secret, and is not repeated. */
static bool parse_options(struct url *url, char *options, bool follows_secret,
                          struct error *error) {
    char mutual[URL_BYTES_MAX] = "";
    for (char *value; (value = strsep(&options, "&"));) {
        char *name = strsep(&value, "=");
        if (!*name && !value)
            continue;
        if (!value || !decode_escapes(value))
            return fail(error, EINVAL, "bad URL: write its options as ?NAME=VALUE&NAME=VALUE");
        if (follows_secret && !client_options_has(name, strlen(name)))
            return fail(error, EINVAL, "bad URL: unknown option after a secret; write & as %%26");
        struct error cause;
        if (!client_options_set(&url->options, name, value, &cause))
            return fail(error, cause.code, "bad URL: %s", cause.message);
        enum option_use use = client_option_use(name);
        if (use != OPTION_IS_PRIVATE)
            repeat_option(use == OPTION_CHECKS_TARGET ? mutual : url->query, name, value);
        follows_secret |= strcasestr(name, "password") ||
                          (strcasestr(name, "secret") && use == OPTION_IS_PRIVATE);
    }
    size_t used_bytes = strlen(url->query);
    if (url->options.secret_is_in_file && url->options.target_secret_is_in_file)
        text_copy(url->query + used_bytes, sizeof url->query - used_bytes, mutual);
    return true;
}

static bool parse_credentials(struct url *url, char **rest, struct error *error) {
    char *at = strrchr(*rest, '@');
    if (!at)
        return true;
    *at = '\0';
    char *secret = *rest, *user = strsep(&secret, strchr(secret, '%') ? "%" : ":");
    *rest = at + 1;
    if (!*user)
        return refuse(url, error, "the user name before '@' is empty");
    if (!text_copy(url->options.user, sizeof url->options.user, user) ||
        (secret && !text_copy(url->options.secret, sizeof url->options.secret, secret)))
        return refuse(url, error, "a user name or secret has at most 255 bytes");
    return true;
}

static uint16_t default_port(const struct url *url) {
    if (url_is_nvme(url))
        return NVME_DEFAULT_PORT;
    if (url->scheme != URL_NFS)
        return ISCSI_PORT;
    if (url->options.nfs_port)
        return url->options.nfs_port;
    return url->options.nfs_rdma ? NFS_RDMA_PORT : NFS_TCP_PORT;
}

/* `port` is NULL if the URL has none. */
static bool parse_port(struct url *url, const char *port, struct error *error) {
    bool has_nfsport = url->scheme == URL_NFS && url->options.nfs_port;
    uint64_t number = default_port(url);
    url->has_port = port || has_nfsport;
    if (!port && url->scheme == URL_SRP)
        return refuse(url, error, "SRP has no default port");
    if (port && (!parse_number(port, UINT16_MAX, &number) || !number))
        return refuse(url, error, "the port must be 1 to 65535");
    if (has_nfsport && number != url->options.nfs_port)
        return refuse(url, error, "its port differs from its nfsport");
    url->port = (uint16_t)number;
    return true;
}

static bool parse_host(struct url *url, const char *authority, struct error *error) {
    struct host_port parts;
    bool is_split = host_port_split(&parts, authority);
    bool is_ipv6 = is_split && memchr(parts.host, ':', parts.host_bytes);
    if (parts.is_bracketed && !is_ipv6)
        return refuse(url, error, "an IPv6 address is written as [::1] or [::1]:PORT");
    if (is_ipv6 && !parts.is_bracketed)
        return refuse(url, error, "an IPv6 address needs brackets, as in [::1]");
    if (!parts.host_bytes)
        return refuse(url, error, "it names no host");
    const char *allowed = is_ipv6 ? LETTERS_AND_DIGITS ".-_:%" : LETTERS_AND_DIGITS ".-_";
    if (strspn(parts.host, allowed) < parts.host_bytes || parts.host_bytes >= sizeof url->host)
        return refuse(url, error, "the host is neither a name nor an address");
    memcpy(url->host, parts.host, parts.host_bytes);
    url->host[parts.host_bytes] = '\0';
    return parse_port(url, parts.port, error);
}

bool url_parse_portal(struct url *url, const char *portal) {
    struct error error;
    url->scheme = URL_ISCSI;
    return parse_host(url, portal, &error);
}

static bool parse_disk_number(struct url *url, const char *text, struct error *error) {
    uint64_t number = 0;
    if (url_is_nvme(url) && (!parse_number(text, UINT32_MAX - 1, &number) || !number))
        return refuse(url, error, "the NSID must be 1 to 4294967294");
    if (!url_is_nvme(url) && !parse_number(text, URL_LUN_MAX, &number))
        return refuse(url, error, "the LUN must be 0 to 16383");
    url->lun = (uint32_t)number;
    return true;
}

static bool parse_disk(struct url *url, char *path, struct error *error) {
    char *target = path ? strsep(&path, "/") : NULL;
    char *lun = strsep(&path, "/");
    bool has_target = target && *target;
    url->has_lun = lun && *lun;
    if (path && *path)
        return refuse(url, error,
                      url_is_nvme(url) ? "something follows the NSID"
                                       : "something follows the LUN");
    if (!has_target) {
        bool is_discovery = !url->has_lun && url->scheme != URL_SRP;
        return is_discovery || refuse(url, error, "it names no target");
    }
    if (!decode_escapes(target) || strlen(target) > URL_NAME_BYTES_MAX)
        return refuse(url, error, "a target's name has at most 223 bytes, none of them zero");
    if (url->scheme == URL_SRP && (strlen(target) != SRP_GUID_DIGITS ||
                                   strspn(target, "0123456789abcdefABCDEF") != SRP_GUID_DIGITS))
        return refuse(url, error, "the GUID must be 16 hex digits");
    text_copy(url->target, sizeof url->target, target);
    if (url_is_nvme(url) && strcmp(target, NVME_DISCOVERY_NQN) == 0) {
        *url->target = '\0';
        return !url->has_lun || refuse(url, error, "the discovery subsystem has no namespaces");
    }
    return !url->has_lun || parse_disk_number(url, lun, error);
}

static bool parse_file(struct url *url, char *path, struct error *error) {
    url->path[0] = '/';
    if (path && (!decode_escapes(path) || !text_copy(url->path + 1, sizeof url->path - 1, path)))
        return refuse(url, error, "a path has at most 4095 bytes, none of them zero");
    return true;
}

static bool check_credentials(const struct client_options *options, struct error *error) {
    if (!*options->user != !*options->secret)
        return fail(error, EINVAL, "CHAP needs both a user and a secret, as in USER%%SECRET@HOST");
    if (!*options->target_user != !*options->target_secret)
        return fail(error, EINVAL, "mutual CHAP needs both target_user and target_secret");
    if (*options->target_user && !*options->user)
        return fail(error, EINVAL, "mutual CHAP needs the initiator's own user and secret too");
    if (*options->target_user && strcmp(options->secret, options->target_secret) == 0)
        return fail(error, EINVAL, "mutual CHAP needs a different secret in each direction");
    return true;
}

static bool check_dhchap_secrets(const struct client_options *options, struct error *error) {
    const char *fault = *options->secret ? dhchap_check_secret(options->secret) : NULL;
    if (fault)
        return fail(error, EINVAL, "the secret %s", fault);
    if (!*options->target_secret)
        return true;
    if (!*options->secret)
        return fail(error, EINVAL, "mutual DH-HMAC-CHAP needs the host's own secret too");
    if (strcmp(options->secret, options->target_secret) == 0)
        return fail(error, EINVAL,
                    "mutual DH-HMAC-CHAP needs a different secret in each direction");
    fault = dhchap_check_secret(options->target_secret);
    return !fault || fail(error, EINVAL, "the target's secret %s", fault);
}

static struct whole_url without_options(const struct url *url, bool escapes) {
    struct whole_url whole;
    bool bracketed = strchr(url->host, ':');
    (void)snprintf(whole.text, sizeof whole.text, "%s://%s%s%s:%u%s%s%s", schemes[url->scheme].name,
                   bracketed ? "[" : "", url->host, bracketed ? "]" : "", url->port,
                   *url->target ? "/" : "", escapes ? "" : url->target, escapes ? "" : url->path);
    if (escapes) {
        append_escaped(whole.text, sizeof whole.text, "", url->target, ":");
        append_escaped(whole.text, sizeof whole.text, "", url->path, ":/");
    }
    size_t used_bytes = strlen(whole.text);
    if (url->has_lun)
        (void)snprintf(whole.text + used_bytes, sizeof whole.text - used_bytes, "/%u", url->lun);
    return whole;
}

struct whole_url url_whole(const struct url *url) {
    struct whole_url whole = without_options(url, true);
    char *query = strchr(whole.text, '\0');
    if (url->scheme == URL_NFS && url->options.nfs_rdma)
        repeat_option(query, "proto", "rdma");
    if (url->options.secret_is_in_file && !url_is_nvme(url))
        repeat_option(query, "user", url->options.user);
    text_copy(query + strlen(query), URL_BYTES_MAX - strlen(query), url->query);
    if (*query)
        *query = '?';
    return whole;
}

void url_set_port(struct url *url, uint16_t port) {
    url->port = port;
    text_escape(url->text, sizeof url->text, without_options(url, false).text);
}

static bool parse_parts(struct url *url, char *rest, struct error *error) {
    bool is_iscsi = url->scheme == URL_ISCSI || url->scheme == URL_ISER;
    char *options = cut_options(rest);
    /* A secret that holds '?' may have been cut in two, and its rest taken for options. */
    bool lacks_at_sign = strchr(rest, '%') && !strchr(rest, '@');
    bool may_cut_secret = is_iscsi && options && (strchr(options, '@') || lacks_at_sign);
    if (!parse_options(url, options, may_cut_secret, error))
        return false;
    if (is_iscsi &&
        (!parse_credentials(url, &rest, error) || !check_credentials(&url->options, error)))
        return false;
    /* A file's path may hold '@'. */
    size_t searched_bytes = url->scheme == URL_NFS ? strcspn(rest, "/") : strlen(rest);
    if (!is_iscsi && memchr(rest, '@', searched_bytes))
        return refuse(url, error,
                      url_is_nvme(url) ? "NVMe takes no user: give the option secret_file"
                                       : "this protocol takes no user or secret");
    if (url_is_nvme(url) && !check_dhchap_secrets(&url->options, error))
        return false;
    if (!parse_host(url, strsep(&rest, "/"), error))
        return false;
    return url->scheme == URL_NFS ? parse_file(url, rest, error) : parse_disk(url, rest, error);
}

bool url_parse(struct url *url, const char *text, const struct client_options *defaults,
               struct error *error) {
    *url = (struct url){.options = *defaults};
    size_t name_bytes = strcspn(text, ":"), scheme = 0;
    while (scheme < array_length(schemes) &&
           (strlen(schemes[scheme].name) != name_bytes ||
            strncasecmp(text, schemes[scheme].name, name_bytes) != 0))
        scheme++;
    if (scheme == array_length(schemes) || strncmp(text + name_bytes, "://", 3) != 0)
        return fail(error, EINVAL,
                    "bad URL: it must start with iscsi://, iser://, srp://, nvme+rdma://, "
                    "nvme+tcp:// or nfs://");
    url->scheme = (enum url_scheme)scheme;
    char rest[URL_BYTES_MAX];
    bool good = text_copy(rest, sizeof rest, text + name_bytes + 3)
                    ? parse_parts(url, rest, error)
                    : fail(error, EINVAL, "bad URL: it is longer than %d bytes", URL_BYTES_MAX);
    explicit_bzero(rest, sizeof rest);
    if (good)
        url_set_port(url, url->port);
    return good;
}
