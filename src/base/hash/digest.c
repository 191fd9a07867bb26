#include "base/hash/digest.h"

#include "base/bytes.h"

/* The newer interface loads a whole provider, which costs megabytes, and can fail. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

void sha256_digest(uint8_t digest[SHA256_BYTES], const void *bytes, size_t length_bytes) {
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, bytes, length_bytes);
    SHA256_Final(digest, &context);
}

/* OpenSSL has SipHash only in a provider that FIPS mode turns off, and allocates for each hash. */
struct siphash_state {
    uint64_t v0, v1, v2, v3;
};

static inline uint64_t rotate_left(uint64_t word, unsigned bits) {
    return word << bits | word >> (64 - bits);
}

static inline void siphash_round(struct siphash_state *state) {
    state->v0 += state->v1;
    state->v2 += state->v3;
    state->v1 = rotate_left(state->v1, 13) ^ state->v0;
    state->v3 = rotate_left(state->v3, 16) ^ state->v2;
    state->v0 = rotate_left(state->v0, 32) + state->v3;
    state->v2 += state->v1;
    state->v1 = rotate_left(state->v1, 17) ^ state->v2;
    state->v3 = rotate_left(state->v3, 21) ^ state->v0;
    state->v2 = rotate_left(state->v2, 32);
}

static inline void siphash_absorb(struct siphash_state *state, uint64_t word) {
    state->v3 ^= word;
    siphash_round(state);
    siphash_round(state);
    state->v0 ^= word;
}

uint64_t siphash(const uint8_t key[SIPHASH_KEY_BYTES], const void *bytes, size_t length_bytes) {
    uint64_t k0 = get_le64(key), k1 = get_le64(key + sizeof k0);
    struct siphash_state state = {k0 ^ 0x736f6d6570736575, k1 ^ 0x646f72616e646f6d,
                                  k0 ^ 0x6c7967656e657261, k1 ^ 0x7465646279746573};
    const uint8_t *next = bytes;
    size_t left_bytes = length_bytes;
    for (; left_bytes >= sizeof k0; left_bytes -= sizeof k0, next += sizeof k0)
        siphash_absorb(&state, get_le64(next));
    uint64_t last = (uint64_t)length_bytes << 56;
    for (size_t index = 0; index < left_bytes; index++)
        last |= (uint64_t)next[index] << 8 * index;
    siphash_absorb(&state, last);
    state.v2 ^= 0xff;
    for (unsigned round = 0; round < 4; round++)
        siphash_round(&state);
    return state.v0 ^ state.v1 ^ state.v2 ^ state.v3;
}
