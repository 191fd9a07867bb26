#include "client/scsi/discovery.h"

#include "base/text.h"
#include "client/scsi/login.h"
#include "client/scsi/lun_list.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct discovery {
    struct backend backend;
    struct backend_setup setup;
    struct login_history history;
    struct initiator *initiator;
    struct timer timer;
    bool is_reported, is_closing;
    struct lun_list luns;
};

static const struct url *url_of(const struct discovery *discovery) {
    return &discovery->setup.paths[0].url;
}

static void report(struct discovery *discovery, const struct error *error) {
    if (discovery->is_reported || discovery->is_closing)
        return;
    discovery->is_reported = true;
    discovery->setup.handler->opened(discovery->setup.owner, error);
}

static void report_url(struct discovery *discovery, const struct url *url) {
    discovery->setup.handler->found(discovery->setup.owner, url_whole(url).text);
}

/* A portal that no URL can name, or that means "this machine", is replaced by the one that was
 * contacted. */
static void found_portal(void *owner, const char *target_name, const char *portal) {
    struct discovery *discovery = owner;
    struct url url = *url_of(discovery), listed;
    struct address address;
    if (portal && url_parse_portal(&listed, portal) &&
        !(address_parse(&address, listed.host, 0) && address_is_wildcard(&address))) {
        text_copy(url.host, sizeof url.host, listed.host);
        url.port = listed.port;
    }
    text_copy(url.target, sizeof url.target, target_name);
    report_url(discovery, &url);
    explicit_bzero(&url, sizeof url);
}

static void luns_listed(struct lun_list *list, const struct error *cause) {
    struct discovery *discovery = container_of(list, struct discovery, luns);
    struct url url = *url_of(discovery);
    url.has_lun = true;
    for (size_t index = 0; index < list->count; index++) {
        uint16_t lun;
        if (lun_list_number(list, index, &lun)) {
            url.lun = lun;
            report_url(discovery, &url);
        }
    }
    explicit_bzero(&url, sizeof url);
    struct error error;
    if (cause)
        backend_blame_path(&error, discovery->setup.paths, cause);
    report(discovery, cause ? &error : NULL);
}

static void ready(void *owner) {
    struct discovery *discovery = owner;
    if (*url_of(discovery)->target)
        lun_list_request(&discovery->luns, discovery->initiator);
    else
        report(discovery, NULL);
}

static void closed(void *owner, const struct error *cause) {
    struct discovery *discovery = owner;
    struct error error = *cause;
    if (!login_ended(&discovery->history, discovery->initiator, &error))
        report(discovery, &error);
    discovery->initiator->operations->destroy(discovery->initiator);
    discovery->initiator = NULL;
    timer_start(discovery->setup.loop, &discovery->timer, 0);
}

static uint64_t silence_limit_ns(const struct discovery *discovery) {
    return url_of(discovery)->options.timeout_ns / 2;
}

static void log_in(struct discovery *discovery) {
    static const struct initiator_handler handler = {.ready = ready, .closed = closed};
    struct error error;
    discovery->initiator =
        login_connect(discovery->setup.loop, &discovery->history, &handler,
                      *url_of(discovery)->target ? NULL : found_portal, discovery, &error);
    if (discovery->initiator) {
        timer_start(discovery->setup.loop, &discovery->timer, silence_limit_ns(discovery));
    } else {
        login_ended(&discovery->history, NULL, &error);
        report(discovery, &error);
    }
}

static void timer_expired(struct timer *timer) {
    struct discovery *discovery = container_of(timer, struct discovery, timer);
    struct backend_setup setup = discovery->setup;
    if (discovery->initiator) {
        login_time_out(discovery->initiator, silence_limit_ns(discovery));
    } else if (discovery->is_closing) {
        free(discovery);
        setup.handler->closed(setup.owner);
    } else {
        log_in(discovery);
    }
}

static void close_discovery(struct backend *backend) {
    struct discovery *discovery = container_of(backend, struct discovery, backend);
    discovery->is_closing = true;
    bool logs_out = discovery->initiator && discovery->is_reported;
    if (logs_out)
        discovery->initiator->operations->logout(discovery->initiator);
    timer_start(discovery->setup.loop, &discovery->timer,
                logs_out ? min64(LOGOUT_WAIT_NS, silence_limit_ns(discovery)) : 0);
}

struct backend *discovery_open(const struct backend_setup *setup, struct error *error) {
    static const struct backend_operations operations = {.close = close_discovery};
    struct discovery *discovery = calloc(1, sizeof *discovery);
    if (!discovery) {
        fail_errno(error, "cannot start discovery");
        return NULL;
    }
    discovery->backend.operations = &operations;
    discovery->setup = *setup;
    discovery->timer.expired = timer_expired;
    discovery->history.path = setup->paths;
    discovery->luns.done = luns_listed;
    timer_start(setup->loop, &discovery->timer, 0);
    return &discovery->backend;
}
