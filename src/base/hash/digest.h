/* The hashes that identities and NFS handles are made from. Hosts store those, so these hashes
 * cannot fail, and do not depend on which algorithms OpenSSL's configuration allows. */
#pragma once

#include "base/common.h"

/* Ends a message about an algorithm of CHAP or DH-HMAC-CHAP, which do depend on it. */
#define OPENSSL_CURE "; check openssl.cnf, and that 'openssl list -providers' shows default or fips"

enum { SHA256_BYTES = 32, SIPHASH_KEY_BYTES = 16 };

void sha256_digest(uint8_t digest[SHA256_BYTES], const void *bytes, size_t length_bytes);

/* SipHash-2-4, whose eight bytes are this number in little-endian order. */
uint64_t siphash(const uint8_t key[SIPHASH_KEY_BYTES], const void *bytes, size_t length_bytes);
