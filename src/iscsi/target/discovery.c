/* Text requests, which in practice means SendTargets (RFC 7143 appendix C). */
#include "iscsi/target/connection.h"

#include <strings.h>

enum {
    CONTINUATION_TAG = 1,
    /* What Linux's iSER initiator can receive in a normal session, whatever it negotiated. */
    ISER_TEXT_SEGMENT_BYTES = 128,
};

static void list_target(struct iscsi_connection *connection, const struct catalog_target *target) {
    const char *refusal;
    bool is_named = false;
    for (const struct catalog_portal *portal = target->portals;
         portal < target->portals + target->portal_count; portal++) {
        struct address address;
        if (!(portal->protocols & connection->mover->protocol) ||
            !catalog_portal_address(portal, &connection->host.local, &address) ||
            !catalog_admit(target, portal, connection->host.name, &connection->host.remote, NULL,
                           &refusal))
            continue;
        if (!is_named)
            keys_add(&connection->text_out, "TargetName", "%s", target->name);
        is_named = true;
        keys_add(&connection->text_out, "TargetAddress", "%s,%u", address_text(&address).text,
                 portal->tag);
    }
}

static void send_targets(struct iscsi_connection *connection, const char *wanted) {
    const struct catalog *catalog = connection->service->hosts.catalog;
    bool wants_all = strcmp(wanted, "All") == 0;
    if (!connection->is_discovery) {
        if (wants_all || !*wanted || strcasecmp(wanted, connection->host.access.target->name) == 0)
            list_target(connection, connection->host.access.target);
        return;
    }
    for (size_t i = 0; i < catalog->target_count; i++)
        if (wants_all || strcasecmp(wanted, catalog->targets[i].name) == 0)
            list_target(connection, &catalog->targets[i]);
}

/* The two declarations that may follow a login. They get no answer. */
static bool take_declaration(struct iscsi_connection *connection, const struct iscsi_key *key) {
    if (strcmp(key->name, "MaxRecvDataSegmentLength") == 0)
        return connection->mover->protocol == PROTOCOL_ISER ||
               iscsi_take_host_segment_size(connection, key->value);
    return strcmp(key->name, "InitiatorAlias") == 0;
}

static void answer_keys(struct iscsi_connection *connection) {
    bool has_listed = false; /* once, so that a short request cannot ask for a huge answer */
    struct iscsi_key key;
    for (size_t offset = 0;
         keys_next(connection->text_in.bytes, connection->text_in.length_bytes, &offset, &key);) {
        if (strcmp(key.name, "SendTargets") == 0 && !has_listed) {
            has_listed = true;
            send_targets(connection, key.value);
        } else if (!take_declaration(connection, &key)) {
            keys_add(&connection->text_out, key.name, "%s",
                     iscsi_negotiation_knows(key.name) ? "Reject" : "NotUnderstood");
        }
    }
    keys_free(&connection->text_in);
}

static void discard_response(struct iscsi_connection *connection) {
    keys_free(&connection->text_out);
    connection->text_sent_bytes = 0;
}

static void send_next_segment(struct iscsi_connection *connection, const uint8_t *request) {
    const struct keys_text *text = &connection->text_out;
    size_t limit_bytes = connection->parameters.send_segment_bytes;
    if (connection->mover->protocol == PROTOCOL_ISER && !connection->is_discovery)
        limit_bytes = ISER_TEXT_SEGMENT_BYTES;
    size_t remaining_bytes = text->length_bytes - connection->text_sent_bytes;
    size_t segment_bytes = min_size(remaining_bytes, limit_bytes);
    bool continues = segment_bytes < remaining_bytes;
    bool is_final =
        !continues && (request[ISCSI_FLAGS] & (ISCSI_FINAL | ISCSI_CONTINUE)) == ISCSI_FINAL;

    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_TEXT_RESPONSE,
                       (is_final ? ISCSI_FINAL : 0) | (continues ? ISCSI_CONTINUE : 0),
                       get_be32(request + ISCSI_TASK_TAG));
    put_be32(header + ISCSI_TRANSFER_TAG, is_final ? ISCSI_NO_TAG : CONTINUATION_TAG);
    connection->mover->send(connection, header,
                            segment_bytes ? text->bytes + connection->text_sent_bytes : NULL,
                            (uint32_t)segment_bytes);
    connection->text_sent_bytes += segment_bytes;
    if (!continues)
        discard_response(connection);
}

void iscsi_text_receive(struct iscsi_connection *connection, const uint8_t *header,
                        const uint8_t *data, uint32_t data_bytes) {
    if (get_be32(header + ISCSI_TRANSFER_TAG) == ISCSI_NO_TAG) {
        keys_free(&connection->text_in);
        discard_response(connection);
    }
    if (!connection->text_out.length_bytes) {
        if (!iscsi_connection_gather_text(connection, header, data, data_bytes)) {
            iscsi_connection_fail(connection, "its text keys are malformed or too long");
            return;
        }
        if (!(header[ISCSI_FLAGS] & ISCSI_CONTINUE))
            answer_keys(connection);
    }
    if (connection->text_out.failed)
        iscsi_connection_close(connection, "the server is out of memory");
    else
        send_next_segment(connection, header);
}
