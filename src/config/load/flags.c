#include "config/load/flags.h"

#include "config/names.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_ADDRESS "127.0.0.1"
#define RAM_PREFIX "ram:"

/* Running out of memory is noted here and reported once, at the end. */
struct flags_builder {
    struct config *config;
    const struct serve_flags *flags;
    struct error *error;
    bool lacks_memory;
    struct address addresses[CONFIG_PORTALS_MAX];
    size_t address_count;
    struct config_initiator allowed; /* without its NVMe hosts, which are in `nqns` */
    struct setting *nqns;
    size_t nqn_count;
    bool allows_all;
};

static struct setting setting_of(struct flags_builder *builder, const char *flag,
                                 const char *text) {
    builder->lacks_memory |= !text;
    return (struct setting){.key = flag, .text = text};
}

static bool name_by_path(struct flags_builder *builder, const char *flag, const char *path,
                         struct setting *name) {
    if (path[0] == '\0')
        return fail(builder->error, EINVAL, "%s is empty; give a path", flag);
    *name = (struct setting){.key = flag,
                             .text = absolute_path(builder->config->arena, path, builder->error)};
    return name->text != NULL;
}

static bool add_disks(struct flags_builder *builder) {
    struct config *config = builder->config;
    size_t count = builder->flags->disks.count;
    config->disks = arena_array(config->arena, count, sizeof *config->disks);
    if (!config->disks)
        return fail_for_memory(builder->error);
    config->disks_count = count;
    for (size_t index = 0; index < count; index++) {
        struct config_disk *disk = &config->disks[index];
        const char *word = builder->flags->disks.items[index];
        if (strncasecmp(word, RAM_PREFIX, strlen(RAM_PREFIX)) == 0) {
            disk->name = setting_of(builder, "disk", arena_format(config->arena, "ram%zu", index));
            disk->ram = setting_of(builder, "the size of a RAM disk", word + strlen(RAM_PREFIX));
        } else if (name_by_path(builder, "the disk", word, &disk->name)) {
            disk->path = setting_of(builder, "the disk", word);
        } else {
            return false;
        }
    }
    return true;
}

static bool map_disks(struct flags_builder *builder, struct config_target *target,
                      size_t first_number) {
    struct config *config = builder->config;
    target->luns = arena_array(config->arena, config->disks_count, sizeof *target->luns);
    if (!target->luns)
        return fail_for_memory(builder->error);
    target->luns_count = config->disks_count;
    for (size_t index = 0; index < config->disks_count; index++) {
        target->luns[index].lun =
            setting_of(builder, "LUN", arena_format(config->arena, "%zu", first_number + index));
        target->luns[index].disk = config->disks[index].name;
    }
    return true;
}

static bool read_addresses(struct flags_builder *builder) {
    const struct serve_flags *flags = builder->flags;
    enum { PORTALS_PER_ADDRESS = 3, ADDRESSES_MAX = 16 };
    _Static_assert(PORTALS_PER_ADDRESS * ADDRESSES_MAX <= CONFIG_PORTALS_MAX, "they must fit");
    if (flags->listen.count > ADDRESSES_MAX)
        return fail(builder->error, EINVAL, "--listen may be given at most %d times",
                    ADDRESSES_MAX);
    builder->address_count = max_size(flags->listen.count, 1);
    for (size_t index = 0; index < builder->address_count; index++) {
        const char *text = flags->listen.count ? flags->listen.items[index] : DEFAULT_ADDRESS;
        struct address *address = &builder->addresses[index];
        if (!address_parse(address, text, 0) || address_port(address) != 0)
            return fail(builder->error, EINVAL,
                        "--listen is '%.80s', but must be a numeric address such as 192.0.2.1 or "
                        "2001:db8::1; the port goes in --port",
                        text);
        if (flags->allow.count == 0 &&
            strcmp(address_host_text(address).text, DEFAULT_ADDRESS) != 0)
            return fail(builder->error, EINVAL,
                        "--listen %s needs --allow, to say who may connect: an initiator name, "
                        "a host's NQN, a network or 'all'",
                        text);
    }
    return true;
}

static bool read_allowed(struct flags_builder *builder) {
    const struct words *allow = &builder->flags->allow;
    struct config_initiator *allowed = &builder->allowed;
    allowed->names = arena_array(builder->config->arena, allow->count + 1, sizeof(struct setting));
    allowed->from = arena_array(builder->config->arena, allow->count, sizeof(struct setting));
    builder->nqns = arena_array(builder->config->arena, allow->count + 1, sizeof(struct setting));
    if (!allowed->names || !allowed->from || !builder->nqns)
        return fail_for_memory(builder->error);
    for (size_t index = 0; index < allow->count; index++) {
        struct setting who = {.key = "--allow", .text = allow->items[index]};
        struct network network;
        if (strcasecmp(who.text, "all") == 0)
            builder->allows_all = true;
        else if (network_parse(&network, who.text))
            allowed->from[allowed->from_count++] = who;
        else if (is_iscsi_name(who.text) || is_srp_host_name(who.text))
            allowed->names[allowed->names_count++] = who;
        else if (strncasecmp(who.text, "nqn.", 4) == 0)
            builder->nqns[builder->nqn_count++] = who;
        else
            return setting_refuse(&who,
                                  "an initiator name (iqn..., eui..., naa... or ib...), a host's "
                                  "NQN (nqn...), a network such as 192.0.2.0/24, or 'all'",
                                  builder->error);
    }
    if (builder->nqn_count > 0 && !builder->flags->nvme_port)
        return fail(builder->error, EINVAL,
                    "--allow with an NQN needs --nvme-port, which turns NVMe on");
    /* Naming the hosts of one protocol must not open the disks to everyone through the other. */
    if (builder->allows_all || allowed->names_count + builder->nqn_count == 0)
        builder->nqns[builder->nqn_count++] = allowed->names[allowed->names_count++] =
            (struct setting){.key = "--allow", .text = "*"};
    if (allowed->from_count == 0)
        allowed->from = NULL;
    return true;
}

static struct setting endpoint_setting(struct flags_builder *builder, struct address address,
                                       uint16_t port) {
    address_set_port(&address, port);
    return setting_of(builder, "--listen",
                      arena_format(builder->config->arena, "%s", address_text(&address).text));
}

static bool add_portals(struct flags_builder *builder, struct config_target *target) {
    static struct setting protocols[] = {{.text = "iscsi"}, {.text = "iser"}, {.text = "srp"}};
    const struct serve_flags *flags = builder->flags;
    uint16_t port = flags->port ? flags->port : ISCSI_DEFAULT_PORT;
    uint16_t iser_port = flags->iser_port ? flags->iser_port : port;
    const uint16_t ports[] = {port, iser_port, flags->srp_port};
    target->portals =
        arena_array(builder->config->arena, builder->address_count * array_length(ports),
                    sizeof *target->portals);
    if (!target->portals)
        return fail_for_memory(builder->error);
    for (size_t index = 0; index < builder->address_count; index++) {
        for (size_t protocol = 0; protocol < array_length(ports) && ports[protocol];) {
            struct config_portal *portal = &target->portals[target->portals_count++];
            portal->listen = endpoint_setting(builder, builder->addresses[index], ports[protocol]);
            portal->protocols = &protocols[protocol];
            /* iSCSI and iSER on the same port are one portal. */
            portal->protocols_count = protocol == 0 && iser_port == port ? 2 : 1;
            protocol += portal->protocols_count;
        }
    }
    return true;
}

/* A target or subsystem that admits these names from the allowed networks. NULL without memory. */
static struct config_target *create_target(struct flags_builder *builder, struct setting *names,
                                           size_t name_count) {
    struct arena *arena = builder->config->arena;
    struct config_target *target = arena_array(arena, 1, sizeof *target);
    if (!target || !(target->initiators = arena_array(arena, 1, sizeof builder->allowed)))
        return NULL;
    target->initiators_count = name_count > 0;
    target->initiators[0] = builder->allowed;
    target->initiators[0].names = names;
    target->initiators[0].names_count = name_count;
    return target;
}

static bool add_target(struct flags_builder *builder) {
    struct config *config = builder->config;
    const struct serve_flags *flags = builder->flags;
    if (flags->srp_guid && !flags->srp_port)
        return fail(builder->error, EINVAL, "--srp-guid needs --srp-port, which turns SRP on");
    if (flags->disks.count == 0)
        return true;
    struct config_target *target = config->targets =
        create_target(builder, builder->allowed.names, builder->allowed.names_count);
    if (!target)
        return fail_for_memory(builder->error);
    config->targets_count = 1;
    target->name = setting_of(builder, "--name", flags->name ? flags->name : DEFAULT_TARGET_NAME);
    target->srp_guid = (struct setting){.key = "--srp-guid", .text = flags->srp_guid};
    return add_disks(builder) && map_disks(builder, target, 0) && add_portals(builder, target);
}

static bool add_subsystem(struct flags_builder *builder) {
    struct config *config = builder->config;
    const struct serve_flags *flags = builder->flags;
    if (!flags->nvme_port)
        return !flags->nqn ||
               fail(builder->error, EINVAL, "--nqn needs --nvme-port, which turns NVMe on");
    if (flags->disks.count == 0)
        return fail(builder->error, EINVAL, "--nvme-port needs a disk to serve; give one");
    struct config_target *subsystem = config->subsystems =
        create_target(builder, builder->nqns, builder->nqn_count);
    struct config_portal *portals =
        arena_array(config->arena, builder->address_count, sizeof *portals);
    if (!subsystem || !portals)
        return fail_for_memory(builder->error);
    config->subsystems_count = 1;
    subsystem->name =
        setting_of(builder, "--nqn", flags->nqn ? flags->nqn : DEFAULT_SUBSYSTEM_NAME);
    subsystem->portals = portals;
    subsystem->portals_count = builder->address_count;
    for (size_t index = 0; index < builder->address_count; index++)
        portals[index].listen =
            endpoint_setting(builder, builder->addresses[index], flags->nvme_port);
    return map_disks(builder, subsystem, 1);
}

static bool listens_beyond_loopback(const struct flags_builder *builder) {
    for (size_t index = 0; index < builder->address_count; index++)
        if (strcmp(address_host_text(&builder->addresses[index]).text, DEFAULT_ADDRESS) != 0)
            return true;
    return false;
}

/* Other users of this machine are hosts like any other, and get in only if --allow covers them.
 * An initiator's name means nothing to NFS, so it opens no export. */
static void keep_private(const struct flags_builder *builder) {
    const struct serve_flags *flags = builder->flags;
    if (flags->disks.count > 0 && flags->allow.count == 0)
        builder->config->private_disks.text = "true";
    if (flags->exports.count > 0 && !builder->allows_all && builder->allowed.from_count == 0)
        builder->config->private_exports.text = "true";
}

/* A server that runs as root acts as whichever user a call names. So by default only a client's
 * root, who alone can use a port below 1024, may make calls. */
static bool exports_are_secure(const struct serve_flags *flags) {
    return geteuid() == 0 && flags->allow.count > 0 && !flags->insecure;
}

/* What every --export has in common. */
static bool describe_exports(struct flags_builder *builder, struct config_export *model) {
    static struct setting anyone = {.text = "*"};
    struct arena *arena = builder->config->arena;
    const struct config_initiator *allowed = &builder->allowed;
    if (allowed->from_count == 0 && !builder->allows_all && listens_beyond_loopback(builder))
        return fail(builder->error, EINVAL,
                    "NFS admits by network alone, so --export needs --allow with a network or "
                    "'all'");
    model->listen_count = builder->address_count;
    model->clients_count = max_size(allowed->from_count, 1);
    model->listen = arena_array(arena, model->listen_count, sizeof *model->listen);
    model->clients = arena_array(arena, model->clients_count, sizeof *model->clients);
    if (!model->listen || !model->clients)
        return fail_for_memory(builder->error);
    for (size_t index = 0; index < model->listen_count; index++)
        model->listen[index] = setting_of(
            builder, "--listen",
            arena_format(arena, "%s", address_host_text(&builder->addresses[index]).text));
    for (size_t index = 0; index < model->clients_count; index++)
        model->clients[index] = (struct config_client){
            .from = allowed->from ? &allowed->from[index] : &anyone,
            .from_count = 1,
            .root_squash.text = builder->flags->no_root_squash ? "false" : "true",
            .secure.text = exports_are_secure(builder->flags) ? "true" : "false"};
    return true;
}

static bool add_exports(struct flags_builder *builder) {
    struct config *config = builder->config;
    const struct serve_flags *flags = builder->flags;
    struct config_export model = {0};
    if (flags->exports.count == 0) {
        if (flags->nfs_port || flags->nfs_rdma_port || flags->no_root_squash || flags->insecure)
            return fail(builder->error, EINVAL,
                        "the NFS options need --export, which turns NFS on");
        return true;
    }
    config->exports = arena_array(config->arena, flags->exports.count, sizeof *config->exports);
    config->nfs = arena_array(config->arena, 1, sizeof *config->nfs);
    if (!config->exports || !config->nfs)
        return fail_for_memory(builder->error);
    config->nfs->port = (struct setting){.key = "--nfs-port", .text = flags->nfs_port};
    config->nfs->rdma_port =
        (struct setting){.key = "--nfs-rdma-port", .text = flags->nfs_rdma_port};
    if (!describe_exports(builder, &model))
        return false;
    config->exports_count = flags->exports.count;
    for (size_t index = 0; index < config->exports_count; index++) {
        config->exports[index] = model;
        if (!name_by_path(builder, "--export", flags->exports.items[index],
                          &config->exports[index].path))
            return false;
    }
    return true;
}

bool config_from_flags(struct config *config, const struct serve_flags *flags,
                       struct error *error) {
    struct flags_builder builder = {.config = config, .flags = flags, .error = error};
    if (flags->disks.count == 0 && flags->exports.count == 0)
        return fail(error, EINVAL,
                    "there is nothing to serve; give a file, a block device, ram:SIZE or --export "
                    "DIR, as in "
                    "'penstock serve ram:1G'");
    if (!read_addresses(&builder) || !read_allowed(&builder))
        return false;
    keep_private(&builder);
    if (!add_target(&builder) || !add_subsystem(&builder) || !add_exports(&builder))
        return false;
    if (builder.lacks_memory)
        return fail_for_memory(error);
    return true;
}
