/* Checks the settings of a configuration, and fills in from them what the server reads. */
#pragma once

#include "config/config.h"

/* Call it once. It reads secret files, but touches no disk and no address. Warnings go to the log.
 */
bool config_validate(struct config *config, struct error *error);

/* Reports each target, subsystem and export that admits nobody. Validation does not, because
 * commands may have admitted hosts that the file lacks. */
typedef void warning_handler(void *context, const char *warning);
void config_report_closed(const struct config *config, warning_handler *report, void *context);
warning_handler config_log_warning;
