/* The request limit: how many requests the host may send. Every SRP_RSP returns credits in its
 * REQUEST LIMIT DELTA, and an SRP_CRED_REQ returns those that no response will. */
#include "srp/target/connection.h"

static void give_owed_credits(struct srp_connection *connection, uint8_t *iu) {
    put_be32(iu + SRP_REQUEST_LIMIT_DELTA, connection->owed_credits);
    connection->host_credits += connection->owed_credits;
    connection->owed_credits = 0;
}

void srp_start_response(struct srp_connection *connection, uint8_t *iu, uint64_t tag) {
    srp_start_iu(iu, SRP_RESPONSE_BYTES, SRP_RSP, tag);
    connection->owed_credits++;
    give_owed_credits(connection, iu);
}

/* A reset on another channel can abort all the commands of this one. No response would then ever
 * bring their credits back. */
static void offer_owed_credits(struct srp_connection *connection) {
    if (!connection->owed_credits || connection->management_count || connection->is_closing ||
        connection->credit_request_is_active)
        return;
    connection->credit_request_is_active = true;
    channel_submit(connection->channel, &connection->credit_request);
}

static uint32_t compose_credit_request(struct channel_work *work, uint8_t *iu) {
    struct srp_connection *connection = container_of(work, struct srp_connection, credit_request);
    srp_start_iu(iu, SRP_HEADER_BYTES, SRP_CRED_REQ, 0);
    give_owed_credits(connection, iu);
    connection->awaits_credit_response = true;
    return SRP_HEADER_BYTES;
}

static void credit_request_done(struct channel_work *work, bool complete) {
    struct srp_connection *connection = container_of(work, struct srp_connection, credit_request);
    connection->credit_request_is_active = false;
    if (complete)
        offer_owed_credits(connection);
}

void srp_init_credit_request(struct srp_connection *connection) {
    connection->credit_request = (struct channel_work){.priority = PRIORITY_UNSOLICITED,
                                                       .compose = compose_credit_request,
                                                       .done = credit_request_done};
}

void srp_owe_credit(struct srp_connection *connection) {
    connection->owed_credits++;
    offer_owed_credits(connection);
}

void srp_receive_credit_response(struct srp_connection *connection) {
    if (!connection->awaits_credit_response) {
        srp_connection_fail(connection, "it answered a request that was not made");
        return;
    }
    connection->awaits_credit_response = false;
    channel_unsolicited_answered(connection->channel);
}
