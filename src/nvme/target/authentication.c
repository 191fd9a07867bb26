/* The host sends a message, and then fetches our answer with a second command. So even a failure
 * waits here until it is fetched, and only then ends the queue.
 *
 * A connected queue goes on serving commands while its host authenticates again. One timer makes
 * sure that this ends, and that a host whose secret was changed proves the new one. */
#include "nvme/target/authentication.h"

#include "base/hash/digest.h"
#include "nvme/dhchap.h"
#include "nvme/dhchap_secret.h"
#include "nvme/dhchap_wire.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>

struct exchange {
    enum dhchap_kind awaited; /* the host's next message, once it has fetched our answer */
    struct dhchap_terms terms;
    struct dhchap_challenge challenge;
    EVP_PKEY *key;
    const char *refusal;   /* set if the answer is a failure */
    uint32_t answer_bytes; /* 0 if none waits to be fetched */
    uint8_t answer[DHCHAP_HEADER_BYTES + DHCHAP_HASH_BYTES_MAX + DHCHAP_PUBLIC_BYTES_MAX];
};

struct nvme_authentication {
    struct nvme_queue *queue;
    struct exchange *exchange; /* NULL between exchanges */
    struct timer timer;
    uint64_t exchange_deadline_ns, new_secret_deadline_ns; /* 0 for none */
    bool has_proved;
    uint8_t proved_digest[SHA256_BYTES]; /* of the secret that the host last proved */
};

static const struct host_rule *rule_of(const struct nvme_authentication *authentication) {
    return authentication->queue->host.access.rule;
}

/* ---- Deadlines, and changes of secret ---- */

static void expire(struct timer *timer) {
    struct nvme_authentication *own = container_of(timer, struct nvme_authentication, timer);
    const char *reason = "its DH-HMAC-CHAP secret was changed, and it did not authenticate again";
    if (own->exchange)
        reason = own->exchange->refusal ? own->exchange->refusal
                                        : "it did not finish authenticating in time";
    nvme_queue_fail(own->queue, reason);
}

static uint64_t now_ns(const struct nvme_authentication *own) {
    return loop_now_ns(own->queue->shard->loop);
}

static void set_timer(struct nvme_authentication *own) {
    struct loop *loop = own->queue->shard->loop;
    uint64_t deadline_ns = own->exchange ? own->exchange_deadline_ns : UINT64_MAX;
    if (own->new_secret_deadline_ns)
        deadline_ns = min64(deadline_ns, own->new_secret_deadline_ns);
    if (deadline_ns == UINT64_MAX)
        timer_cancel(loop, &own->timer);
    else
        timer_start(loop, &own->timer, deadline_ns - min64(deadline_ns, now_ns(own)));
}

/* It is of the key, so that another spelling of a secret is no change. */
static bool digest_secret(const char *text, uint8_t *digest) {
    struct dhchap_secret secret;
    bool is_made = !dhchap_parse_secret(text, &secret);
    if (is_made)
        sha256_digest(digest, &secret, sizeof secret);
    OPENSSL_cleanse(&secret, sizeof secret);
    return is_made;
}

static bool has_proved_one_of(const struct nvme_authentication *own,
                              const struct catalog_account *accounts) {
    uint8_t digest[SHA256_BYTES];
    for (const struct catalog_account *account = accounts; account; account = account->next)
        if (digest_secret(account->secret, digest) &&
            CRYPTO_memcmp(digest, own->proved_digest, sizeof digest) == 0)
            return true;
    return false;
}

/* Linux gives a controller up for good when its secret is refused. So a host whose secret was
 * changed is not dropped at once, but has time to be given the new one and to prove it. */
const char *nvme_recheck_account(struct host_connection *host, const struct host_rule *rule) {
    struct nvme_queue *queue = container_of(host, struct nvme_queue, host);
    struct nvme_authentication *own = queue->authentication;
    bool has_proved = own && own->has_proved, is_needed = nvme_must_authenticate(rule);
    if (!is_needed && (queue->phase == QUEUE_AUTHENTICATING || (own && own->exchange)))
        return "its DH-HMAC-CHAP secret was removed while it authenticated";
    if (!has_proved)
        return is_needed && queue->phase == QUEUE_CONNECTED
                   ? "it must now authenticate with DH-HMAC-CHAP"
                   : NULL;
    if (!is_needed || has_proved_one_of(own, &rule->account))
        own->new_secret_deadline_ns = 0;
    else if (queue->phase != QUEUE_CONNECTED)
        return "its DH-HMAC-CHAP secret was changed while it authenticated";
    else if (!own->new_secret_deadline_ns)
        own->new_secret_deadline_ns = now_ns(own) + NVME_NEW_SECRET_TIMEOUT_NS;
    set_timer(own);
    return NULL;
}

/* ---- An exchange's life ---- */

static bool begin_exchange(struct nvme_queue *queue) {
    if (!queue->authentication)
        queue->authentication = OPENSSL_zalloc(sizeof *queue->authentication);
    struct nvme_authentication *own = queue->authentication;
    if (!own)
        return false;
    own->queue = queue;
    own->timer.expired = expire;
    own->exchange = OPENSSL_zalloc(sizeof *own->exchange);
    if (!own->exchange)
        return false;
    own->exchange->awaited = DHCHAP_NEGOTIATE;
    own->exchange_deadline_ns = now_ns(own) + NVME_CONNECT_TIMEOUT_NS;
    set_timer(own);
    return true;
}

static void free_exchange(struct nvme_authentication *own) {
    if (own->exchange)
        EVP_PKEY_free(own->exchange->key);
    OPENSSL_clear_free(own->exchange, sizeof *own->exchange);
    own->exchange = NULL;
}

static enum nvme_authentication_outcome succeed(struct nvme_authentication *own) {
    free_exchange(own);
    set_timer(own);
    return AUTHENTICATION_SUCCEEDED;
}

void nvme_authentication_free(struct nvme_queue *queue) {
    struct nvme_authentication *own = queue->authentication;
    if (!own)
        return;
    timer_cancel(queue->shard->loop, &own->timer);
    free_exchange(own);
    OPENSSL_clear_free(own, sizeof *own);
    queue->authentication = NULL;
}

/* Makes Failure1 the answer. The first refusal stands. Returns false. */
static bool refuse(struct exchange *exchange, enum dhchap_reason reason, const char *refusal) {
    if (!exchange->refusal) {
        exchange->refusal = refusal;
        exchange->answer_bytes = dhchap_write_failure(exchange->answer, DHCHAP_FAILURE_1,
                                                      exchange->terms.transaction, reason);
    }
    return false;
}

static bool refuse_malformed(struct exchange *exchange) {
    return refuse(exchange, DHCHAP_INCORRECT_PAYLOAD, "it sent a malformed DH-HMAC-CHAP message");
}

static bool refuse_out_of_turn(struct exchange *exchange) {
    return refuse(exchange, DHCHAP_INCORRECT_MESSAGE, "it took a step of DH-HMAC-CHAP out of turn");
}

/* ---- Negotiate ---- */

static bool choose_hash(struct exchange *exchange, const uint8_t *offer) {
    const char *refusal = "it offered none of the hashes SHA-256, SHA-384 and SHA-512";
    for (size_t i = 0; i < offer[DHCHAP_DESCRIPTOR_HASH_COUNT]; i++) {
        exchange->terms.hash = offer[DHCHAP_DESCRIPTOR_HASHES + i];
        if (dhchap_can_use_hash(exchange->terms.hash))
            return true;
        if (dhchap_hash_bytes(exchange->terms.hash))
            refusal = "this system's OpenSSL allows no HMAC that it offered" OPENSSL_CURE;
    }
    return refuse(exchange, DHCHAP_HASH_UNUSABLE, refusal);
}

/* Any group is better than none. The smallest is best, because the arithmetic runs on the loop and
 * its cost grows quickly with the size. */
static bool choose_group(struct exchange *exchange, const uint8_t *offer) {
    static const uint8_t preferred[] = {DHCHAP_FFDHE_2048, DHCHAP_FFDHE_3072, DHCHAP_FFDHE_4096,
                                        DHCHAP_FFDHE_6144, DHCHAP_FFDHE_8192, DHCHAP_NO_GROUP};
    const char *refusal = "it offered no known Diffie-Hellman group";
    for (size_t i = 0; i < array_length(preferred); i++) {
        exchange->terms.group = preferred[i];
        if (!memchr(offer + DHCHAP_DESCRIPTOR_GROUPS, preferred[i],
                    offer[DHCHAP_DESCRIPTOR_GROUP_COUNT]))
            continue;
        if (dhchap_can_use_group(exchange->terms.group))
            return true;
        refusal =
            "this system's OpenSSL allows no Diffie-Hellman group that it offered" OPENSSL_CURE;
    }
    return refuse(exchange, DHCHAP_GROUP_UNUSABLE, refusal);
}

static bool choose_terms(struct exchange *exchange, const uint8_t *message, uint32_t length_bytes) {
    size_t count = message[DHCHAP_NEGOTIATE_DESCRIPTOR_COUNT];
    if (length_bytes < DHCHAP_SHORT_BYTES + count * DHCHAP_DESCRIPTOR_BYTES)
        return refuse_malformed(exchange);
    if (message[DHCHAP_NEGOTIATE_SECURE_CHANNEL])
        return refuse(exchange, DHCHAP_SECURE_CHANNEL_MISMATCH,
                      "it asked for TLS to follow its authentication");
    for (size_t i = 0; i < count; i++) {
        const uint8_t *offer = message + DHCHAP_SHORT_BYTES + i * DHCHAP_DESCRIPTOR_BYTES;
        if (offer[DHCHAP_DESCRIPTOR_PROTOCOL] != DHCHAP_PROTOCOL_ID)
            continue;
        if (offer[DHCHAP_DESCRIPTOR_HASH_COUNT] > DHCHAP_DESCRIPTOR_LIST_MAX ||
            offer[DHCHAP_DESCRIPTOR_GROUP_COUNT] > DHCHAP_DESCRIPTOR_LIST_MAX)
            return refuse_malformed(exchange);
        return choose_hash(exchange, offer) && choose_group(exchange, offer);
    }
    return refuse(exchange, DHCHAP_PROTOCOL_UNUSABLE, "it did not offer DH-HMAC-CHAP");
}

static void write_challenge(struct exchange *exchange) {
    const struct dhchap_terms *terms = &exchange->terms;
    uint8_t *answer = exchange->answer, hash_bytes = dhchap_hash_bytes(terms->hash);
    uint16_t public_bytes = dhchap_public_bytes(terms->group);
    exchange->awaited = DHCHAP_REPLY;
    exchange->answer_bytes =
        dhchap_begin_message(answer, DHCHAP_CHALLENGE, terms->transaction,
                             (uint32_t)DHCHAP_HEADER_BYTES + hash_bytes + public_bytes);
    dhchap_make_challenge(&exchange->challenge);
    answer[DHCHAP_HASH_LENGTH] = hash_bytes;
    answer[DHCHAP_CHALLENGE_HASH] = (uint8_t)terms->hash;
    answer[DHCHAP_CHALLENGE_GROUP] = (uint8_t)terms->group;
    put_le16(answer + DHCHAP_PUBLIC_LENGTH, public_bytes);
    put_le32(answer + DHCHAP_SEQUENCE, exchange->challenge.sequence);
    memcpy(answer + DHCHAP_HEADER_BYTES, exchange->challenge.value, hash_bytes);
    if (terms->group == DHCHAP_NO_GROUP)
        return;
    exchange->key = dhchap_make_key(terms->group, answer + DHCHAP_HEADER_BYTES + hash_bytes);
    if (!exchange->key)
        refuse(exchange, DHCHAP_GROUP_UNUSABLE,
               "OpenSSL could not make a Diffie-Hellman key" OPENSSL_CURE);
}

/* ---- Reply ---- */

static bool check_reply(struct exchange *exchange, const uint8_t *reply, uint32_t length_bytes) {
    size_t hash_bytes = dhchap_hash_bytes(exchange->terms.hash);
    size_t public_bytes = dhchap_public_bytes(exchange->terms.group);
    if (length_bytes < DHCHAP_HEADER_BYTES + 2 * hash_bytes + public_bytes ||
        reply[DHCHAP_HASH_LENGTH] != hash_bytes ||
        get_le16(reply + DHCHAP_PUBLIC_LENGTH) != public_bytes || reply[DHCHAP_IS_MUTUAL] > 1 ||
        (reply[DHCHAP_IS_MUTUAL] && !get_le32(reply + DHCHAP_SEQUENCE)))
        return refuse_malformed(exchange);
    const uint8_t *challenge = reply + DHCHAP_HEADER_BYTES + hash_bytes;
    if (reply[DHCHAP_IS_MUTUAL] && memcmp(challenge, exchange->challenge.value, hash_bytes) == 0)
        return refuse(exchange, DHCHAP_NOT_AUTHENTIC, "it reflected our own challenge");
    if (exchange->key && !dhchap_agree(&exchange->terms, exchange->key, challenge + hash_bytes))
        return refuse(exchange, DHCHAP_INCORRECT_PAYLOAD, "its Diffie-Hellman value is not valid");
    return true;
}

static bool check_response(struct nvme_authentication *own, const uint8_t *response) {
    struct exchange *exchange = own->exchange;
    const struct nvme_queue *queue = own->queue;
    const char *refusal = "its DH-HMAC-CHAP secret is wrong";
    for (const struct catalog_account *account = &rule_of(own)->account; account;
         account = account->next) {
        struct dhchap_prover prover = {false, account->secret, queue->host.name,
                                       queue->subsystem_nqn};
        uint8_t expected[DHCHAP_HASH_BYTES_MAX];
        bool is_computed =
            dhchap_respond(&exchange->terms, &prover, &exchange->challenge, expected);
        if (!is_computed)
            refusal = "OpenSSL could not compute the HMAC that checks its secret" OPENSSL_CURE;
        bool matches = is_computed &&
                       !CRYPTO_memcmp(response, expected, dhchap_hash_bytes(exchange->terms.hash));
        OPENSSL_cleanse(expected, sizeof expected);
        if (matches && digest_secret(account->secret, own->proved_digest)) {
            own->has_proved = true;
            own->new_secret_deadline_ns = 0;
            set_timer(own);
            return true;
        }
    }
    return refuse(exchange, DHCHAP_NOT_AUTHENTIC, refusal);
}

static void write_success(struct nvme_authentication *own, const uint8_t *reply) {
    struct exchange *exchange = own->exchange;
    const struct nvme_queue *queue = own->queue;
    uint8_t *answer = exchange->answer, hash_bytes = reply[DHCHAP_HASH_LENGTH];
    bool is_mutual = reply[DHCHAP_IS_MUTUAL];
    exchange->awaited = DHCHAP_SUCCESS_2;
    exchange->answer_bytes =
        dhchap_begin_message(answer, DHCHAP_SUCCESS_1, exchange->terms.transaction,
                             DHCHAP_HEADER_BYTES + (is_mutual ? hash_bytes : 0U));
    answer[DHCHAP_HASH_LENGTH] = hash_bytes;
    answer[DHCHAP_IS_MUTUAL] = is_mutual;
    if (!is_mutual)
        return;
    struct dhchap_challenge challenge = {.sequence = get_le32(reply + DHCHAP_SEQUENCE)};
    memcpy(challenge.value, reply + DHCHAP_HEADER_BYTES + hash_bytes, hash_bytes);
    struct dhchap_prover prover = {true, rule_of(own)->mutual_account.secret, queue->subsystem_nqn,
                                   queue->host.name};
    if (!prover.secret)
        refuse(exchange, DHCHAP_NOT_AUTHENTIC,
               "it asked for mutual DH-HMAC-CHAP, and no controller secret is configured for it");
    else if (!dhchap_respond(&exchange->terms, &prover, &challenge, answer + DHCHAP_HEADER_BYTES))
        refuse(exchange, DHCHAP_NOT_AUTHENTIC,
               "OpenSSL could not compute our response" OPENSSL_CURE);
}

/* ---- The two commands ---- */

static bool check_header(struct exchange *exchange, const uint8_t *message, uint32_t length_bytes) {
    if (length_bytes < DHCHAP_SHORT_BYTES)
        return refuse_malformed(exchange);
    uint16_t transaction = get_le16(message + DHCHAP_TRANSACTION);
    if (exchange->awaited == DHCHAP_NEGOTIATE)
        exchange->terms.transaction = transaction;
    if (exchange->answer_bytes || get_be16(message + DHCHAP_KIND) != exchange->awaited)
        return refuse_out_of_turn(exchange);
    return transaction == exchange->terms.transaction || refuse_malformed(exchange);
}

static enum nvme_authentication_outcome take_message(struct nvme_authentication *own,
                                                     const uint8_t *message, uint32_t length_bytes,
                                                     const char **refusal) {
    struct exchange *exchange = own->exchange;
    if (exchange->refusal) { /* it should have fetched our failure */
        *refusal = exchange->refusal;
        return AUTHENTICATION_FAILED;
    }
    if (length_bytes >= DHCHAP_SHORT_BYTES && get_be16(message + DHCHAP_KIND) == DHCHAP_FAILURE_2) {
        *refusal = message[DHCHAP_FAILURE_REASON] == DHCHAP_NOT_AUTHENTIC
                       ? "it expects another DH-HMAC-CHAP secret of the controller"
                       : "it gave up authenticating";
        refuse(exchange, DHCHAP_NOT_AUTHENTIC, *refusal);
        return AUTHENTICATION_FAILED;
    }
    if (!check_header(exchange, message, length_bytes))
        return AUTHENTICATION_GOES_ON;
    if (exchange->awaited == DHCHAP_SUCCESS_2)
        return succeed(own);
    if (exchange->awaited == DHCHAP_NEGOTIATE) {
        if (choose_terms(exchange, message, length_bytes))
            write_challenge(exchange);
    } else if (check_reply(exchange, message, length_bytes) &&
               check_response(own, message + DHCHAP_HEADER_BYTES)) {
        write_success(own, message);
    }
    return AUTHENTICATION_GOES_ON;
}

static enum nvme_authentication_outcome refuse_command(struct nvme_command *command,
                                                       enum nvme_status status) {
    command->status = nvme_final(status);
    return AUTHENTICATION_GOES_ON;
}

static enum nvme_authentication_outcome give_answer(struct nvme_command *command, uint8_t *data,
                                                    const char **refusal) {
    struct nvme_authentication *own = command->queue->authentication;
    struct exchange *exchange = own->exchange;
    if (!exchange->answer_bytes)
        refuse_out_of_turn(exchange);
    if (command->data_bytes < exchange->answer_bytes)
        return refuse_command(command, NVME_INVALID_FIELD);
    memcpy(data, exchange->answer, exchange->answer_bytes);
    if (exchange->refusal) {
        *refusal = exchange->refusal;
        return AUTHENTICATION_FAILED;
    }
    exchange->answer_bytes = 0;
    bool is_last = exchange->awaited == DHCHAP_SUCCESS_2 && !exchange->answer[DHCHAP_IS_MUTUAL];
    return is_last ? succeed(own) : AUTHENTICATION_GOES_ON;
}

enum nvme_authentication_outcome nvme_authenticate(struct nvme_command *command, uint8_t *data,
                                                   const char **refusal) {
    struct nvme_queue *queue = command->queue;
    const uint8_t *entry = command->entry;
    if (!nvme_must_authenticate(queue->host.access.rule))
        return refuse_command(command, NVME_SEQUENCE_ERROR);
    if (get_le32(entry + DHCHAP_COMMAND_PROTOCOL) >> 8 != DHCHAP_SECURITY_PROTOCOL >> 8 ||
        !command->data_bytes)
        return refuse_command(command, NVME_INVALID_FIELD);
    if (get_le32(entry + DHCHAP_COMMAND_LENGTH) != command->data_bytes)
        return refuse_command(command, NVME_SGL_LENGTH_INVALID);
    if (!(queue->authentication && queue->authentication->exchange) && !begin_exchange(queue)) {
        command->status = NVME_INTERNAL_ERROR;
        *refusal = "there was no memory to authenticate it";
        return AUTHENTICATION_FAILED;
    }
    if (entry[NVME_FABRICS_TYPE] == NVME_AUTHENTICATION_RECEIVE)
        return give_answer(command, data, refusal);
    return take_message(queue->authentication, data, command->data_bytes, refusal);
}
