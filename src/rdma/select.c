#include "rdma/select.h"

#include "base/text.h"
#include "rdma/iwarp/iwarp.h"
#include "rdma/strict/strict.h"
#include "rdma/verbs/verbs.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

bool rdma_parse_mode(struct rdma_options *options, const char *text, struct error *error) {
    static const char *const names[] = {
        [RDMA_AUTO] = "auto", [RDMA_VERBS] = "verbs", [RDMA_BUILTIN] = "builtin"};
    for (enum rdma_mode mode = RDMA_AUTO; mode <= RDMA_BUILTIN; mode++)
        if (strcasecmp(text, names[mode]) == 0) {
            options->mode = mode;
            return true;
        }
    return fail(error, EINVAL, "'%s' is not an RDMA provider; choose auto, verbs or builtin", text);
}

bool rdma_parse_profile(struct rdma_options *options, const char *text, struct error *error) {
    options->profile = strict_find_profile(text);
    if (options->profile)
        return true;
    return fail(error, EINVAL, "'%s' is not an RDMA profile; choose " STRICT_PROFILE_NAMES, text);
}

bool rdma_parse_mpa_crc(struct rdma_options *options, const char *text, struct error *error) {
    options->without_mpa_crc = strcasecmp(text, "off") == 0;
    if (options->without_mpa_crc || strcasecmp(text, "on") == 0)
        return true;
    return fail(error, EINVAL, "'%s' is not a setting of the MPA CRC; choose on or off", text);
}

/* The adapters that a listener or a connection will use. */
struct adapters {
    struct provider *provider;
    bool has_iwarp;
    struct verbs_names names;
};

static struct adapters one_adapter(const struct verbs_adapter *adapter) {
    struct adapters one = {verbs_provider(), adapter->is_iwarp, {.count = 1}};
    text_copy(one.names.text, sizeof one.names.text, adapter->name);
    return one;
}

/* `adapters` is NULL for the built-in iWARP. `why` then gives the reason, unless the user chose it.
 */
static bool use_provider(struct rdma_choice *choice, const struct rdma_options *options,
                         const struct adapters *adapters, const char *why, struct error *error) {
    *choice = (struct rdma_choice){.takes_tcp_port = adapters && adapters->has_iwarp};
    if (adapters)
        choice->provider = adapters->provider;
    else if (options->is_privileged)
        choice->provider = choice->builtin = iwarp_privileged_provider(!options->without_mpa_crc);
    else
        choice->provider = choice->builtin = iwarp_provider(!options->without_mpa_crc);
    snprintf(choice->description, sizeof choice->description, "%s%s%s",
             adapters ? verbs_names_text(&adapters->names).text : "built-in iWARP",
             options->profile ? " with the profile " : "",
             options->profile ? options->profile->name : "");
    choice->name_bytes = strlen(choice->description);
    if (why)
        snprintf(choice->description + choice->name_bytes,
                 sizeof choice->description - choice->name_bytes, " (%.140s)", why);
    if (options->profile)
        choice->provider = strict_provider_create(choice->provider, options->profile);
    return choice->provider || fail(error, ENOMEM, "no memory for an RDMA profile");
}

static bool do_without_adapter(struct rdma_choice *choice, const struct rdma_options *options,
                               const struct error *why, struct error *error) {
    if (options->mode != RDMA_VERBS)
        return use_provider(choice, options, NULL, why->message, error);
    return fail(error, why->code, "cannot use verbs: %s; %s", why->message,
                why->code == EADDRINUSE ? OWN_PORT_CURE
                                        : "use an address on an adapter, or " BUILTIN_CURE);
}

/* Loopback belongs to no adapter, so only `verbs` tries one there. */
static bool is_for_builtin(const struct rdma_options *options, const struct address *address) {
    return options->mode == RDMA_BUILTIN ||
           (options->mode == RDMA_AUTO && address_is_loopback(address));
}

static bool use_builtin(struct rdma_choice *choice, const struct rdma_options *options,
                        struct error *error) {
    return use_provider(choice, options, NULL, options->mode == RDMA_AUTO ? "on loopback" : NULL,
                        error);
}

static bool use_adapter(struct rdma_choice *choice, const struct rdma_options *options,
                        struct adapters adapters, const struct address *local, bool port_serves_tcp,
                        struct error *error) {
    struct error why;
    if (!adapters.has_iwarp || !port_serves_tcp)
        return use_provider(choice, options, &adapters, NULL, error);
    fail(&why, EADDRINUSE, "the iWARP %s cannot share port %u with TCP",
         verbs_names_text(&adapters.names).text, address_port(local));
    return do_without_adapter(choice, options, &why, error);
}

/* The TCP port goes to TCP's own protocols, or else to an iWARP adapter that is plugged in, or else
 * to the built-in iWARP. RoCE and InfiniBand need none, so they are served in every case. */
static bool choose_for_wildcard(struct rdma_choice *choice, const struct rdma_options *options,
                                const struct address *local, bool port_serves_tcp,
                                struct error *error) {
    struct verbs_survey survey;
    struct error why;
    if (!verbs_survey(&survey, &why))
        return do_without_adapter(choice, options, &why, error);
    bool is_auto = options->mode == RDMA_AUTO;
    struct adapters all = {verbs_provider(), survey.iwarp.is_present, survey.usable};
    if (!port_serves_tcp && (!is_auto || survey.iwarp.has_active_port))
        return use_provider(choice, options, &all, NULL, error);
    if (survey.other.is_present) {
        struct adapters others = {verbs_provider_beside_tcp(is_auto), false, survey.other.names};
        bool is_chosen = use_provider(choice, options, &others, NULL, error);
        choice->wants_builtin_too = is_auto;
        return is_chosen;
    }
    if (!is_auto || survey.iwarp.has_active_port)
        return use_adapter(choice, options, all, local, true, error);
    fail(&why, ENODEV, "the iWARP %s %s no active port", verbs_names_text(&all.names).text,
         all.names.count > 1 ? "have" : "has");
    return do_without_adapter(choice, options, &why, error);
}

bool rdma_choose_local(struct rdma_choice *choice, const struct rdma_options *options,
                       const struct address *local, bool port_serves_tcp, struct error *error) {
    struct verbs_adapter adapter;
    struct error why;
    if (is_for_builtin(options, local))
        return use_builtin(choice, options, error);
    if (address_is_wildcard(local))
        return choose_for_wildcard(choice, options, local, port_serves_tcp, error);
    if (!verbs_find_local(local, &adapter, &why))
        return do_without_adapter(choice, options, &why, error);
    return use_adapter(choice, options, one_adapter(&adapter), local, port_serves_tcp, error);
}

bool rdma_choose_remote(struct rdma_choice *choice, const struct rdma_options *options,
                        const struct address *remote, const struct origin *origin,
                        struct error *error) {
    struct verbs_adapter adapter;
    struct error why;
    if (is_for_builtin(options, remote))
        return use_builtin(choice, options, error);
    const struct address *source = origin_source(origin);
    if (!(source ? verbs_find_local(source, &adapter, &why)
                 : verbs_find_remote(remote, &adapter, &why)))
        return do_without_adapter(choice, options, &why, error);
    struct adapters one = one_adapter(&adapter);
    return use_provider(choice, options, &one, NULL, error);
}

void rdma_choice_release(struct rdma_choice *choice) {
    if (choice->provider)
        choice->provider->destroy(choice->provider);
    choice->provider = choice->builtin = NULL;
}

void rdma_adopt_socket(const struct rdma_choice *choice, struct shard *shard, int fd,
                       incoming_function *incoming, void *context) {
    struct provider *wrapper = choice->provider == choice->builtin ? NULL : choice->provider;
    iwarp_adopt_socket(choice->builtin, wrapper, shard, fd, incoming, context);
}
