#include "config/validate/validate.h"

#include "base/log.h"
#include "base/memory/budget.h"
#include "config/validate/parts.h"

static bool validate_memory(struct config *config, struct error *error) {
    if (!config->memory.text || (setting_size(&config->memory, &config->memory_bytes, error) &&
                                 config->memory_bytes >= MEMORY_LIMIT_BYTES_MIN))
        return true;
    return setting_refuse(&config->memory,
                          "a size of at least 16M, in whole units, such as 1536M or 4G", error);
}

/* Once the endpoints are known. */
static bool validate_metrics(struct config *config, struct error *error) {
    struct address *address = &config->metrics_address;
    if (!config->metrics.text)
        return true;
    if (!address_parse(address, config->metrics.text, 0) || address_port(address) == 0)
        return setting_refuse(&config->metrics,
                              "a numeric address and a port, such as \"127.0.0.1:9287\"", error);
    for (size_t index = 0; index < config->endpoint_count; index++) {
        const struct address *taken = &config->endpoints[index].address;
        if (address_covers(taken, address) || address_covers(address, taken))
            return fail_at(error, &config->metrics.place,
                           "metrics cannot share %s%s with hosts; choose another port",
                           address_text(taken).text,
                           place_text(&config->endpoints[index].place).text);
    }
    return true;
}

/* Only a socket on this machine tells which user is at its other end. */
static bool validate_privacy(struct config *config, const struct setting *setting, unsigned uses,
                             struct error *error) {
    bool is_private = false;
    if (!setting_flag(setting, &is_private, error))
        return false;
    for (size_t index = 0; is_private && index < config->endpoint_count; index++) {
        const struct config_endpoint *endpoint = &config->endpoints[index];
        if (endpoint->uses & uses && !address_is_loopback(&endpoint->address))
            return fail_at(error, &endpoint->place,
                           "%s admits only users of this machine, and %s is not a loopback "
                           "address; listen on 127.0.0.1, or remove that key",
                           setting->key, address_text(&endpoint->address).text);
    }
    config->private_uses |= is_private ? uses : 0;
    return true;
}

bool config_validate(struct config *config, struct error *error) {
    struct validation validation = {.config = config, .error = error};
    config->disk_names.compare = compare_settings;
    if (!validate_memory(config, error) || !validate_disks(&validation) ||
        !validate_targets(&validation) || !validate_exports(&validation) ||
        !validate_metrics(config, error))
        return false;
    if (!validate_privacy(config, &config->private_disks,
                          USE_ISCSI | USE_ISER | USE_SRP | USES_OF_NVME, error) ||
        !validate_privacy(config, &config->private_exports, USE_NFS_TCP | USE_NFS_RDMA, error))
        return false;
    return !config->discovery || validate_authentication(&validation, config->discovery);
}

void config_log_warning(void *context UNUSED, const char *warning) {
    log_warning("%s", warning);
}

static void report_closed_targets(const struct config_target *targets, size_t count,
                                  warning_handler *report, void *context) {
    for (size_t index = 0; index < count; index++) {
        const struct config_target *target = &targets[index];
        struct error warning;
        if (target->initiators_count > 0)
            continue;
        fail_at(&warning, &target->place,
                "the %s %s has no %s, so it admits only hosts that 'penstock disk map' names",
                target_noun(target), target->name.text,
                target->is_subsystem ? "hosts" : "initiators");
        report(context, warning.message);
    }
}

void config_report_closed(const struct config *config, warning_handler *report, void *context) {
    report_closed_targets(config->targets, config->targets_count, report, context);
    report_closed_targets(config->subsystems, config->subsystems_count, report, context);
    for (size_t index = 0; index < config->exports_count; index++) {
        const struct config_export *export = &config->exports[index];
        struct error warning;
        if (export->nfs.client_count > 0)
            continue;
        fail_at(&warning, &export->place,
                "the export %s has no clients, so it admits only those that 'penstock export add' "
                "names",
                export->path.text);
        report(context, warning.message);
    }
}
