/* A secret is "DHHC-1:", two digits for the hash, ":", the key and its CRC-32 in base64, and ":".
 */
#include "nvme/dhchap_secret.h"

#include "base/bytes.h"
#include "base/random.h"

#include <isa-l/crc.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <strings.h>

#define PREFIX "DHHC-1:"
#define TLS_PREFIX "NVMeTLSkey-"
#define WHITE_SPACE " \t\r\n"
#define BASE64_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
#define MAKE_ONE "; make one with `nvme gen-dhchap-key`"
#define COPY_AGAIN "; copy it again, whole and on one line"

enum { CHECKSUM_BYTES = 4, DIGITS_MAX = (DHCHAP_KEY_BYTES_MAX + CHECKSUM_BYTES + 2) / 3 * 4 };

static const char *decode_key(const char *digits, struct dhchap_secret *secret) {
    size_t digit_count = strspn(digits, BASE64_DIGITS);
    size_t padded_count = digit_count + strspn(digits + digit_count, "=");
    const char *rest = digits + padded_count + (digits[padded_count] == ':');
    if (rest[strspn(rest, WHITE_SPACE)])
        return "has a character that does not belong in its key, or text after it" COPY_AGAIN;
    size_t key_bytes = digit_count * 3 / 4 - CHECKSUM_BYTES;
    if ((key_bytes != 32 && key_bytes != 48 && key_bytes != 64) ||
        padded_count != round_up(digit_count, 4))
        return "does not have a key of 32, 48 or 64 bytes and a checksum" COPY_AGAIN;

    uint8_t decoded[DIGITS_MAX / 4 * 3];
    bool is_intact = EVP_DecodeBlock(decoded, (const uint8_t *)digits, (int)padded_count) > 0 &&
                     crc32_gzip_refl(0, decoded, key_bytes) == get_le32(decoded + key_bytes);
    if (is_intact) {
        secret->key_bytes = (uint8_t)key_bytes;
        memcpy(secret->key, decoded, key_bytes);
    }
    OPENSSL_cleanse(decoded, sizeof decoded);
    return is_intact ? NULL : "does not match its own checksum" COPY_AGAIN;
}

const char *dhchap_parse_secret(const char *text, struct dhchap_secret *secret) {
    *secret = (struct dhchap_secret){0};
    text += strspn(text, WHITE_SPACE);
    if (strncasecmp(text, TLS_PREFIX, strlen(TLS_PREFIX)) == 0)
        return "is a key for TLS, not for DH-HMAC-CHAP" MAKE_ONE;
    if (strncasecmp(text, PREFIX, strlen(PREFIX)) != 0)
        return "does not begin with \"" PREFIX "\"" MAKE_ONE;
    const char *hash = text + strlen(PREFIX);
    if (hash[0] != '0' || hash[1] < '0' || hash[1] > '3' || hash[2] != ':')
        return "does not have 00, 01, 02 or 03 and a colon after \"" PREFIX "\"" COPY_AGAIN;
    secret->hash = (uint8_t)(hash[1] - '0');
    return decode_key(hash + 3, secret);
}

const char *dhchap_check_secret(const char *text) {
    struct dhchap_secret secret;
    const char *problem = dhchap_parse_secret(text, &secret);
    OPENSSL_cleanse(&secret, sizeof secret);
    return problem;
}

void dhchap_invent_secret(char text[DHCHAP_INVENTED_BYTES]) {
    enum { KEY_BYTES = 32 };
    uint8_t key[KEY_BYTES + CHECKSUM_BYTES];
    random_secret(key, KEY_BYTES);
    put_le32(key + KEY_BYTES, crc32_gzip_refl(0, key, KEY_BYTES));
    char *digits = stpcpy(text, PREFIX "00:");
    memcpy(digits + EVP_EncodeBlock((uint8_t *)digits, key, sizeof key), ":", sizeof ":");
    OPENSSL_cleanse(key, sizeof key);
}
