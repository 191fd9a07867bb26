/* Injects the kinds of fault that the plan allows, while requests are in flight. */
#pragma once

#include "sim/world.h"

struct faults *faults_create(struct sim_world *world);
void faults_destroy(struct faults *faults);

void faults_note_request(struct faults *faults); /* a fault may follow soon */
void faults_stop(struct faults *faults);
bool faults_have_passed(const struct faults *faults);

bool faults_were_injected(const struct faults *faults);

/* Whether the faults so far could keep a request waiting for a whole timeout. */
bool faults_excuse_timeouts(const struct faults *faults);
