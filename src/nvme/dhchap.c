#include "nvme/dhchap.h"

#include "base/bytes.h"
#include "base/random.h"
#include "nvme/dhchap_secret.h"

#include <openssl/core_names.h>
#include <openssl/dh.h>
#include <openssl/err.h>
#include <openssl/evp.h>

static const struct {
    const char *name;
    uint16_t size_bytes;
} hashes[] = {{NULL, 0}, {"SHA256", 32}, {"SHA384", 48}, {"SHA512", 64}},
  groups[] = {{NULL, 0},          {"ffdhe2048", 256}, {"ffdhe3072", 384},
              {"ffdhe4096", 512}, {"ffdhe6144", 768}, {"ffdhe8192", 1024}};

uint8_t dhchap_hash_bytes(unsigned hash) {
    return hash < array_length(hashes) ? (uint8_t)hashes[hash].size_bytes : 0;
}

uint16_t dhchap_public_bytes(enum dhchap_group group) {
    return groups[group].size_bytes;
}

void dhchap_make_challenge(struct dhchap_challenge *challenge) {
    do
        random_secret(challenge, sizeof *challenge);
    while (challenge->sequence == 0); /* which would mean that there is no challenge */
}

static EVP_PKEY_CTX *key_generator(enum dhchap_group group) {
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(NULL, "DH", NULL);
    if (context && EVP_PKEY_keygen_init(context) > 0 &&
        EVP_PKEY_CTX_set_group_name(context, groups[group].name) > 0)
        return context;
    EVP_PKEY_CTX_free(context);
    ERR_clear_error();
    return NULL;
}

bool dhchap_can_use_group(unsigned group) {
    if (group == DHCHAP_NO_GROUP || group >= array_length(groups))
        return group == DHCHAP_NO_GROUP;
    EVP_PKEY_CTX *context = key_generator(group);
    bool is_allowed = context != NULL;
    EVP_PKEY_CTX_free(context);
    return is_allowed;
}

EVP_PKEY *dhchap_make_key(enum dhchap_group group, uint8_t *public_value) {
    EVP_PKEY *key = NULL;
    size_t length_bytes;
    EVP_PKEY_CTX *context = key_generator(group);
    bool is_made =
        context && EVP_PKEY_generate(context, &key) > 0 &&
        EVP_PKEY_get_octet_string_param(key, OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY, public_value,
                                        groups[group].size_bytes, &length_bytes);
    EVP_PKEY_CTX_free(context);
    if (is_made)
        return key;
    EVP_PKEY_free(key);
    return NULL;
}

/* The primes are safe, so the quick check, that 1 < value < p - 1, rules out every small subgroup.
 * The full check would take many times as long as the rest of the exchange. */
static bool is_in_range(EVP_PKEY *peer) {
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_pkey(NULL, peer, NULL);
    bool is_valid = context && EVP_PKEY_public_check_quick(context) > 0;
    EVP_PKEY_CTX_free(context);
    return is_valid;
}

bool dhchap_agree(struct dhchap_terms *terms, EVP_PKEY *key, const uint8_t *peer_value) {
    uint8_t shared[DHCHAP_PUBLIC_BYTES_MAX];
    size_t size_bytes = groups[terms->group].size_bytes;
    EVP_PKEY *peer = EVP_PKEY_new();
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_pkey(NULL, key, NULL);
    /* The padding keeps the shared value's leading zeros, which are hashed too. */
    bool has_agreed = peer && context && EVP_PKEY_copy_parameters(peer, key) > 0 &&
                      EVP_PKEY_set1_encoded_public_key(peer, peer_value, size_bytes) > 0 &&
                      is_in_range(peer) && EVP_PKEY_derive_init(context) > 0 &&
                      EVP_PKEY_CTX_set_dh_pad(context, 1) > 0 &&
                      EVP_PKEY_derive_set_peer_ex(context, peer, 0) > 0 &&
                      EVP_PKEY_derive(context, shared, &size_bytes) > 0 &&
                      EVP_Q_digest(NULL, hashes[terms->hash].name, NULL, shared, size_bytes,
                                   terms->session_key, NULL);
    OPENSSL_cleanse(shared, sizeof shared);
    EVP_PKEY_CTX_free(context);
    EVP_PKEY_free(peer);
    ERR_clear_error(); /* or this thread's next user of OpenSSL would find a bad value's errors */
    return has_agreed;
}

struct hmac_part {
    const void *bytes;
    size_t length_bytes;
};

/* `digest` may be one of the inputs. */
static bool hmac(unsigned hash, const uint8_t *key, size_t key_bytes, const struct hmac_part *parts,
                 size_t part_count, uint8_t *digest) {
    OSSL_PARAM parameters[] = {
        OSSL_PARAM_construct_utf8_string(OSSL_MAC_PARAM_DIGEST, (char *)hashes[hash].name, 0),
        OSSL_PARAM_END,
    };
    EVP_MAC *algorithm = EVP_MAC_fetch(NULL, "HMAC", NULL);
    EVP_MAC_CTX *context = algorithm ? EVP_MAC_CTX_new(algorithm) : NULL;
    bool is_sound = context && EVP_MAC_init(context, key, key_bytes, parameters);
    for (size_t i = 0; is_sound && i < part_count; i++)
        is_sound = EVP_MAC_update(context, parts[i].bytes, parts[i].length_bytes);
    size_t digest_bytes;
    is_sound = is_sound && EVP_MAC_final(context, digest, &digest_bytes, hashes[hash].size_bytes);
    EVP_MAC_CTX_free(context);
    EVP_MAC_free(algorithm);
    if (!is_sound)
        ERR_clear_error();
    return is_sound;
}

/* FIPS mode refuses keys under 14 bytes, but no key of DH-HMAC-CHAP is shorter than this one. */
bool dhchap_can_use_hash(unsigned hash) {
    uint8_t key[32] = {0}, digest[DHCHAP_HASH_BYTES_MAX];
    return dhchap_hash_bytes(hash) && hmac(hash, key, sizeof key, NULL, 0, digest);
}

static bool bind_to_owner(struct dhchap_secret *secret, const char *nqn) {
    static const char label[] = "NVMe-over-Fabrics";
    if (!secret->hash)
        return true;
    struct hmac_part parts[] = {{nqn, strlen(nqn)}, {label, strlen(label)}};
    size_t key_bytes = secret->key_bytes;
    secret->key_bytes = dhchap_hash_bytes(secret->hash);
    return hmac(secret->hash, secret->key, key_bytes, parts, array_length(parts), secret->key);
}

bool dhchap_respond(const struct dhchap_terms *terms, const struct dhchap_prover *prover,
                    const struct dhchap_challenge *challenge, uint8_t *response) {
    size_t hash_bytes = dhchap_hash_bytes(terms->hash);
    const char *role = prover->is_controller ? "Controller" : "HostHost";
    uint8_t value[DHCHAP_HASH_BYTES_MAX];
    memcpy(value, challenge->value, hash_bytes);
    uint8_t numbers[7] = {0}; /* the last byte says that no secure channel follows */
    put_le32(numbers, challenge->sequence);
    put_le16(numbers + 4, terms->transaction);
    struct hmac_part parts[] = {
        {value, hash_bytes},
        {numbers, sizeof numbers},
        {role, strlen(role)},
        {prover->nqn, strlen(prover->nqn) + 1},
        {prover->peer_nqn, strlen(prover->peer_nqn)},
    };

    struct dhchap_secret secret;
    bool is_sound =
        !dhchap_parse_secret(prover->secret, &secret) && bind_to_owner(&secret, prover->nqn) &&
        (terms->group == DHCHAP_NO_GROUP ||
         hmac(terms->hash, terms->session_key, hash_bytes, parts, 1, value)) &&
        hmac(terms->hash, secret.key, secret.key_bytes, parts, array_length(parts), response);
    OPENSSL_cleanse(&secret, sizeof secret);
    OPENSSL_cleanse(value, sizeof value);
    return is_sound;
}
