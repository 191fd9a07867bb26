/* A scrape is suspended until the next status has been collected and a worker has written it as
 * text. Scrapes that wait together get the same page. */
#include "server/admin/metrics.h"

#include "base/log.h"
#include "server/admin/status.h"

#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CONNECTIONS_MAX = 32, IDLE_SECONDS = 30 };
/* While slow readers hold this much text, no more is made: later scrapes get the newest. */
#define TEXT_BYTES_MAX (64 * MIB)

/* The text of one status. It is freed when the last scrape that was given it ends. */
struct metrics_page {
    struct metrics *metrics;
    char *text;
    size_t length_bytes;
    unsigned reader_count;
    struct list_node node;
};

struct metrics {
    struct server *server;
    struct MHD_Daemon *daemon;
    struct watch watch;
    struct timer timer, next_collection;
    /* Scrapes that wait for the next collection, and those that wait for the present one. */
    struct list waiting, collecting;
    struct list pages; /* the newest first */
    size_t text_bytes;
    uint64_t collection_start_ns, pause_until_ns;
};

/* Its connection is suspended until it has its page. */
struct scrape {
    struct MHD_Connection *connection;
    struct metrics_page *page; /* NULL if there was no memory */
    struct list_node node;
};

static void run_soon(struct metrics *metrics, uint64_t delay_ns) {
    timer_start(metrics->server->runtime.control, &metrics->timer, delay_ns);
}

static void run(struct metrics *metrics) {
    MHD_UNSIGNED_LONG_LONG timeout_ms = 0;
    MHD_run(metrics->daemon);
    if (MHD_get_timeout(metrics->daemon, &timeout_ms) == MHD_YES)
        run_soon(metrics, timeout_ms * MILLISECOND_NS);
}

static void run_for_event(struct watch *watch, uint32_t events UNUSED) {
    run(container_of(watch, struct metrics, watch));
}

static void run_for_timer(struct timer *timer) {
    run(container_of(timer, struct metrics, timer));
}

static void release_page(struct metrics_page *page) {
    if (!page || --page->reader_count > 0)
        return;
    page->metrics->text_bytes -= page->length_bytes;
    list_remove(&page->node);
    free(page->text);
    free(page);
}

static void resume_scrapes(struct metrics *metrics, struct list *scrapes,
                           struct metrics_page *page) {
    for (struct list_node *node; (node = list_pop(scrapes));) {
        struct scrape *scrape = container_of(node, struct scrape, node);
        scrape->page = page;
        if (page)
            page->reader_count++;
        MHD_resume_connection(scrape->connection);
    }
    run_soon(metrics, 0);
}

static void schedule_collection(struct metrics *metrics) {
    struct loop *loop = metrics->server->runtime.control;
    uint64_t now_ns = monotonic_ns();
    if (list_is_empty(&metrics->collecting) && !list_is_empty(&metrics->waiting) &&
        !metrics->next_collection.running)
        timer_start(loop, &metrics->next_collection,
                    max64(metrics->pause_until_ns, now_ns) - now_ns);
}

/* The next collection waits for as long as this took, so that scrapes cannot keep a core busy. */
static void end_collection(struct metrics *metrics, struct metrics_page *page) {
    metrics->pause_until_ns = 2 * monotonic_ns() - metrics->collection_start_ns;
    resume_scrapes(metrics, &metrics->collecting, page);
    schedule_collection(metrics);
}

static void page_written(void *context, char *text, size_t length_bytes) {
    struct metrics *metrics = context;
    struct metrics_page *page = text ? malloc(sizeof *page) : NULL;
    if (!page) {
        free(text);
        end_collection(metrics, NULL);
        return;
    }
    *page = (struct metrics_page){
        .metrics = metrics, .text = text, .length_bytes = length_bytes, .reader_count = 1};
    metrics->text_bytes += length_bytes;
    list_prepend(&metrics->pages, &page->node);
    end_collection(metrics, page);
    release_page(page);
}

static void start_collection(struct timer *timer) {
    struct metrics *metrics = container_of(timer, struct metrics, next_collection);
    if (metrics->text_bytes >= TEXT_BYTES_MAX) {
        resume_scrapes(metrics, &metrics->waiting,
                       container_of(list_first(&metrics->pages), struct metrics_page, node));
        return;
    }
    list_splice(&metrics->collecting, &metrics->waiting);
    metrics->collection_start_ns = monotonic_ns();
    struct status_order order = {.write = metrics_write, .done = page_written, .context = metrics};
    if (!status_collect(metrics->server, order))
        end_collection(metrics, NULL);
}

/* The text must last until the request is complete. */
static enum MHD_Result respond(struct MHD_Connection *connection, unsigned code, const char *text) {
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(text), (void *)text, MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            "text/plain; version=0.0.4; charset=utf-8");
    enum MHD_Result result = MHD_queue_response(connection, code, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result handle_request(void *context, struct MHD_Connection *connection,
                                      const char *url, const char *method,
                                      const char *version UNUSED, const char *upload UNUSED,
                                      size_t *upload_bytes UNUSED, void **request_state) {
    struct metrics *metrics = context;
    struct scrape *scrape = *request_state;
    if (scrape)
        return scrape->page ? respond(connection, MHD_HTTP_OK, scrape->page->text) : MHD_NO;
    /* Prometheus keeps its connection, and would go on using an address that has been removed. */
    if (!metrics_listener_covers(
            &metrics->server->metrics_listener,
            MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd))
        return MHD_NO;
    if (strcmp(url, "/metrics") != 0)
        return respond(connection, MHD_HTTP_NOT_FOUND, "The metrics are at /metrics.\n");
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return respond(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "Use GET.\n");
    if (!(*request_state = scrape = malloc(sizeof *scrape)))
        return MHD_NO;
    *scrape = (struct scrape){.connection = connection};
    list_append(&metrics->waiting, &scrape->node);
    schedule_collection(metrics);
    MHD_suspend_connection(connection);
    return MHD_YES;
}

static void completed(void *context UNUSED, struct MHD_Connection *connection UNUSED,
                      void **request_state, enum MHD_RequestTerminationCode code UNUSED) {
    struct scrape *scrape = *request_state;
    if (scrape)
        release_page(scrape->page);
    free(scrape);
}

static bool start_daemon(struct metrics *metrics, struct error *error) {
    metrics->daemon =
        MHD_start_daemon(MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME, 0,
                         NULL, NULL, handle_request, metrics, MHD_OPTION_CONNECTION_LIMIT,
                         CONNECTIONS_MAX, MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS,
                         MHD_OPTION_NOTIFY_COMPLETED, completed, NULL, MHD_OPTION_END);
    if (metrics->daemon)
        metrics->watch.fd =
            MHD_get_daemon_info(metrics->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    return (metrics->daemon &&
            loop_watch(metrics->server->runtime.control, &metrics->watch, EPOLLIN)) ||
           fail_errno(error, "cannot serve metrics");
}

static void destroy(struct metrics *metrics) {
    struct loop *loop = metrics->server->runtime.control;
    loop_unwatch(loop, &metrics->watch);
    resume_scrapes(metrics, &metrics->waiting, NULL); /* the library stops with none suspended */
    timer_cancel(loop, &metrics->next_collection);
    timer_cancel(loop, &metrics->timer);
    if (metrics->daemon)
        MHD_stop_daemon(metrics->daemon);
    free(metrics);
}

static struct metrics *create(struct server *server, struct error *error) {
    struct metrics *metrics = malloc(sizeof *metrics);
    if (!metrics) {
        fail_for_memory(error);
        return NULL;
    }
    *metrics = (struct metrics){.server = server,
                                .watch.ready = run_for_event,
                                .timer.expired = run_for_timer,
                                .next_collection.expired = start_collection};
    list_init(&metrics->waiting);
    list_init(&metrics->collecting);
    list_init(&metrics->pages);
    if (start_daemon(metrics, error))
        return metrics;
    destroy(metrics);
    return NULL;
}

/* The library closes the descriptor even if it refuses it. */
static void accepted(struct tcp_listener *tcp_listener, int fd) {
    struct server *server =
        container_of(tcp_listener, struct server, metrics_listener.tcp_listener);
    struct error error;
    if (!server->metrics && !(server->metrics = create(server, &error))) {
        log_warning("%s", error.message);
        close(fd);
        return;
    }
    struct address local, remote = tcp_listener->address;
    socket_addresses(fd, &local, &remote);
    MHD_add_connection(server->metrics->daemon, fd, &remote.any, address_bytes(&remote));
    run_soon(server->metrics, 0);
}

bool metrics_start(struct server *server, struct error *error) {
    server->metrics_listener =
        (struct metrics_listener){.runtime = &server->runtime, .tcp_listener.accepted = accepted};
    if (metrics_listener_set(&server->metrics_listener,
                             server_metrics_address(server, server->generation->config), error))
        return true;
    if (!server->runtime.retries)
        return false;
    /* No disk stays down for the sake of metrics. */
    log_error("%s; it will be retried", error->message);
    return true;
}

void metrics_stop(struct server *server) {
    metrics_listener_close_unless_at(&server->metrics_listener, NULL);
    if (server->metrics)
        destroy(server->metrics);
}
