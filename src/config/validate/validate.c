#include "config/validate/validate.h"

#include "config/validate/parts.h"

bool config_validate(struct config *config, struct error *error) {
    struct validation validation = {.config = config, .error = error};
    config->disk_names.compare = compare_settings;
    if (!validate_disks(&validation) || !validate_targets(&validation) ||
        !validate_exports(&validation))
        return false;
    return !config->discovery || validate_authentication(&validation, config->discovery);
}
