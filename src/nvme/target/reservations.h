/* The reservation commands, and the feature that keeps reservations through a loss of power. */
#pragma once

#include "block/task/task.h"

/* Each gets a task whose path is up to date and has a disk, and which has yet to pass the gate. */
task_step nvme_serve_reservation_register, nvme_serve_reservation_report;
task_step nvme_serve_reservation_acquire, nvme_serve_reservation_release;
task_step nvme_serve_reservation_persistence; /* Get Features or Set Features, on the admin queue */

/* RESCAP, for Identify Namespace. */
uint8_t nvme_reservation_capabilities(const struct path *path);
