/* Tells systemd of the server's state, if it was built with libsystemd and started by it. */
#pragma once

#ifdef HAVE_LIBSYSTEMD
#include <systemd/sd-daemon.h>
#endif

static inline void notify_systemd(const char *state) {
#ifdef HAVE_LIBSYSTEMD
    sd_notify(0, state);
#else
    (void)state;
#endif
}
