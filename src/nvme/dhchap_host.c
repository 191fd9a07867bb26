/* Each function that returns a length has written the next message, and has set the state. */
#include "nvme/dhchap_host.h"

#include "base/hash/digest.h"
#include "base/random.h"
#include "nvme/dhchap_secret.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>

static bool check_secrets(const struct dhchap_host *host, struct error *error) {
    if (!host->secret)
        return fail(error, EACCES, "the subsystem requires DH-HMAC-CHAP; give the host's secret");
    const char *problem = dhchap_check_secret(host->secret);
    if (problem)
        return fail(error, EACCES, "the host's DH-HMAC-CHAP secret %s", problem);
    problem = host->controller_secret ? dhchap_check_secret(host->controller_secret) : NULL;
    return !problem || fail(error, EACCES, "the controller's DH-HMAC-CHAP secret %s", problem);
}

static bool write_negotiate(struct dhchap_host *host, uint8_t *message, uint32_t *length_bytes,
                            struct error *error) {
    random_secret(&host->transaction, sizeof host->transaction);
    *length_bytes = dhchap_begin_message(message, DHCHAP_NEGOTIATE, host->transaction,
                                         DHCHAP_SHORT_BYTES + DHCHAP_DESCRIPTOR_BYTES);
    message[DHCHAP_NEGOTIATE_DESCRIPTOR_COUNT] = 1;
    uint8_t *offer = message + DHCHAP_SHORT_BYTES;
    offer[DHCHAP_DESCRIPTOR_PROTOCOL] = DHCHAP_PROTOCOL_ID;
    for (unsigned hash = DHCHAP_SHA_256; hash <= DHCHAP_SHA_512; hash++)
        if (dhchap_can_use_hash(hash))
            offer[DHCHAP_DESCRIPTOR_HASHES + offer[DHCHAP_DESCRIPTOR_HASH_COUNT]++] = (uint8_t)hash;
    for (unsigned group = DHCHAP_NO_GROUP; group <= DHCHAP_FFDHE_8192; group++)
        if (dhchap_can_use_group(group))
            offer[DHCHAP_DESCRIPTOR_GROUPS + offer[DHCHAP_DESCRIPTOR_GROUP_COUNT]++] =
                (uint8_t)group;
    if (!offer[DHCHAP_DESCRIPTOR_HASH_COUNT])
        return fail(error, EACCES,
                    "this system's OpenSSL allows no hash of DH-HMAC-CHAP" OPENSSL_CURE);
    host->state = DHCHAP_HOST_SENT_NEGOTIATE;
    return true;
}

static uint32_t give_up(struct dhchap_host *host, uint8_t *message, enum dhchap_reason reason,
                        const char *failure) {
    host->state = DHCHAP_HOST_SENT_FAILURE;
    host->failure = failure;
    return dhchap_write_failure(message, DHCHAP_FAILURE_2, host->transaction, reason);
}

static uint32_t write_reply(struct dhchap_host *host, uint8_t *message,
                            const struct dhchap_terms *terms, const uint8_t *public_value) {
    uint8_t *values = message + DHCHAP_HEADER_BYTES;
    uint32_t hash_bytes = host->hash_bytes;
    uint16_t public_bytes = dhchap_public_bytes(terms->group);
    struct dhchap_challenge challenge = {.sequence = get_le32(message + DHCHAP_SEQUENCE)};
    memcpy(challenge.value, values, hash_bytes);

    uint32_t length_bytes =
        dhchap_begin_message(message, DHCHAP_REPLY, host->transaction,
                             DHCHAP_HEADER_BYTES + 2 * hash_bytes + public_bytes);
    message[DHCHAP_HASH_LENGTH] = host->hash_bytes;
    put_le16(message + DHCHAP_PUBLIC_LENGTH, public_bytes);
    memcpy(values + hash_bytes + hash_bytes, public_value, public_bytes);
    struct dhchap_prover prover = {false, host->secret, host->host_nqn, host->subsystem_nqn};
    bool is_sound = dhchap_respond(terms, &prover, &challenge, values);
    if (is_sound && host->controller_secret) {
        dhchap_make_challenge(&challenge);
        message[DHCHAP_IS_MUTUAL] = 1;
        put_le32(message + DHCHAP_SEQUENCE, challenge.sequence);
        memcpy(values + hash_bytes, challenge.value, hash_bytes);
        prover = (struct dhchap_prover){true, host->controller_secret, host->subsystem_nqn,
                                        host->host_nqn};
        is_sound = dhchap_respond(terms, &prover, &challenge, host->expected_response);
    }
    if (!is_sound)
        return give_up(host, message, DHCHAP_HASH_UNUSABLE,
                       "OpenSSL could not compute a response" OPENSSL_CURE);
    host->state = DHCHAP_HOST_SENT_REPLY;
    return length_bytes;
}

static bool exchange_keys(struct dhchap_terms *terms, const uint8_t *peer_value,
                          uint8_t *public_value) {
    if (terms->group == DHCHAP_NO_GROUP)
        return true;
    EVP_PKEY *key = dhchap_make_key(terms->group, public_value);
    bool has_agreed = key && dhchap_agree(terms, key, peer_value);
    EVP_PKEY_free(key);
    return has_agreed;
}

static uint32_t answer_challenge(struct dhchap_host *host, uint8_t *message) {
    struct dhchap_terms terms = {
        .hash = message[DHCHAP_CHALLENGE_HASH],
        .group = message[DHCHAP_CHALLENGE_GROUP],
        .transaction = host->transaction,
    };
    host->hash_bytes = dhchap_hash_bytes(terms.hash);
    if (!dhchap_can_use_hash(terms.hash))
        return give_up(host, message, DHCHAP_HASH_UNUSABLE,
                       "the controller chose a hash that was not offered");
    if (!dhchap_can_use_group(terms.group))
        return give_up(host, message, DHCHAP_GROUP_UNUSABLE,
                       "the controller chose a Diffie-Hellman group that was not offered");
    if (message[DHCHAP_HASH_LENGTH] != host->hash_bytes ||
        get_le16(message + DHCHAP_PUBLIC_LENGTH) != dhchap_public_bytes(terms.group))
        return give_up(host, message, DHCHAP_INCORRECT_PAYLOAD,
                       "the controller's challenge is malformed");
    uint8_t public_value[DHCHAP_PUBLIC_BYTES_MAX];
    if (!exchange_keys(&terms, message + DHCHAP_HEADER_BYTES + host->hash_bytes, public_value))
        return give_up(host, message, DHCHAP_INCORRECT_PAYLOAD,
                       "the controller's Diffie-Hellman value is not valid");
    uint32_t length_bytes = write_reply(host, message, &terms, public_value);
    OPENSSL_cleanse(&terms, sizeof terms);
    return length_bytes;
}

static uint32_t check_controller(struct dhchap_host *host, uint8_t *message) {
    bool matches = CRYPTO_memcmp(message + DHCHAP_HEADER_BYTES, host->expected_response,
                                 host->hash_bytes) == 0;
    OPENSSL_cleanse(host->expected_response, sizeof host->expected_response);
    if (!message[DHCHAP_IS_MUTUAL] || message[DHCHAP_HASH_LENGTH] != host->hash_bytes)
        return give_up(host, message, DHCHAP_INCORRECT_PAYLOAD,
                       "the controller did not answer our challenge");
    if (!matches)
        return give_up(host, message, DHCHAP_NOT_AUTHENTIC,
                       "the controller does not have the secret that was given for it");
    host->state = DHCHAP_HOST_SENT_SUCCESS;
    return dhchap_begin_message(message, DHCHAP_SUCCESS_2, host->transaction, DHCHAP_HEADER_BYTES);
}

static const char *explain_refusal(const struct dhchap_host *host, unsigned reason) {
    switch (reason) {
    case DHCHAP_NOT_AUTHENTIC:
        return host->controller_secret
                   ? "the controller refused the host's secret, or has no secret of its own"
                   : "the controller refused the host's secret";
    case DHCHAP_PROTOCOL_UNUSABLE:
        return "the controller requires another protocol";
    case DHCHAP_SECURE_CHANNEL_MISMATCH:
        return "the controller requires TLS";
    case DHCHAP_HASH_UNUSABLE:
        return "the controller accepts none of our hashes";
    case DHCHAP_GROUP_UNUSABLE:
        return "the controller accepts none of our Diffie-Hellman groups";
    default:
        return "the controller did not understand our message";
    }
}

static enum dhchap_action report_failure(const char *failure, struct error *error) {
    fail(error, EACCES, "DH-HMAC-CHAP failed: %s", failure);
    return DHCHAP_FAILED;
}

static enum dhchap_action take_message(struct dhchap_host *host, uint8_t *message,
                                       uint32_t *length_bytes, struct error *error) {
    bool awaits_challenge = host->state == DHCHAP_HOST_AWAITS_CHALLENGE;
    unsigned kind = get_be16(message + DHCHAP_KIND);
    if (kind == DHCHAP_FAILURE_1)
        return report_failure(explain_refusal(host, message[DHCHAP_FAILURE_REASON]), error);
    if (kind != (awaits_challenge ? DHCHAP_CHALLENGE : DHCHAP_SUCCESS_1))
        *length_bytes = give_up(host, message, DHCHAP_INCORRECT_MESSAGE,
                                "the controller sent a message out of turn");
    else if (get_le16(message + DHCHAP_TRANSACTION) != host->transaction)
        *length_bytes = give_up(host, message, DHCHAP_INCORRECT_PAYLOAD,
                                "the controller sent a message of another exchange");
    else if (awaits_challenge)
        *length_bytes = answer_challenge(host, message);
    else if (host->controller_secret)
        *length_bytes = check_controller(host, message);
    else
        return DHCHAP_SUCCEEDED;
    return DHCHAP_SEND;
}

enum dhchap_action dhchap_host_step(struct dhchap_host *host, uint8_t *buffer,
                                    uint32_t *length_bytes, struct error *error) {
    switch (host->state) {
    case DHCHAP_HOST_STARTS:
        if (!check_secrets(host, error) || !write_negotiate(host, buffer, length_bytes, error))
            return DHCHAP_FAILED;
        return DHCHAP_SEND;
    case DHCHAP_HOST_SENT_NEGOTIATE:
    case DHCHAP_HOST_SENT_REPLY:
        host->state = host->state == DHCHAP_HOST_SENT_REPLY ? DHCHAP_HOST_AWAITS_SUCCESS
                                                            : DHCHAP_HOST_AWAITS_CHALLENGE;
        memset(buffer, 0, DHCHAP_BUFFER_BYTES);
        *length_bytes = DHCHAP_BUFFER_BYTES;
        return DHCHAP_RECEIVE;
    case DHCHAP_HOST_AWAITS_CHALLENGE:
    case DHCHAP_HOST_AWAITS_SUCCESS:
        return take_message(host, buffer, length_bytes, error);
    case DHCHAP_HOST_SENT_SUCCESS:
        return DHCHAP_SUCCEEDED;
    default:
        return report_failure(host->failure, error);
    }
}
