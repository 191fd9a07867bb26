/* Validates the secrets with which hosts authenticate: CHAP accounts and DH-HMAC-CHAP secrets. */
#include "base/secret_file.h"
#include "config/validate/parts.h"
#include "nvme/dhchap_secret.h"

#include <string.h>

enum { ADVISED_SECRET_BYTES = 12 };

static void warn_if_public(const struct setting *setting) {
    if (secret_file_is_public(setting->text))
        warn_at(&setting->place, "every user may read the secret in %.300s; use 'chmod o-r' on it",
                setting->text);
}

static const char *read_secret_file(struct validation *validation, struct setting *setting) {
    struct arena *arena = validation->config->arena;
    struct error *error = validation->error;
    const char *path = setting_path(setting, arena);
    if (!path) {
        fail_for_memory(error);
        return NULL;
    }
    setting->text = path;
    struct secret_file file;
    const char *secret = NULL;
    enum secret_file_result result = secret_file_read(&file, path, SECRET_ALONE, error);
    if (result == SECRET_FILE_MALFORMED)
        fail_at(error, &setting->place, "%s must hold the secret alone, on one line, in UTF-8",
                path);
    else if (result != SECRET_FILE_GOOD)
        fail_at(error, &setting->place, "%s; secret_file must name a readable file",
                error->message);
    else if (!(secret = arena_format(arena, "%s", file.secret)))
        fail_for_memory(error);
    else
        warn_if_public(setting);
    explicit_bzero(&file, sizeof file);
    return secret;
}

/* A secret that nobody knows, in a form that suits CHAP as well as DH-HMAC-CHAP. */
static const char *invent_secret(struct validation *validation,
                                 const struct config_account *written) {
    warn_at(&written->place, "this secret is withheld, so nobody can authenticate with it; give "
                             "secret or secret_file in place of withheld");
    validation->config->withheld_count++;
    validation->config->withheld_place = written->place;
    char *secret = arena_array(validation->config->arena, DHCHAP_INVENTED_BYTES, 1);
    if (secret)
        dhchap_invent_secret(secret);
    else
        fail_for_memory(validation->error);
    return secret;
}

/* Leaves a file's secret in `secret`, so that a change of the file counts as a difference. */
static const char *read_secret(struct validation *validation, struct config_account *written,
                               const char *what) {
    bool is_withheld = false;
    /* The message leaves the value out, since it is likely to be the secret. */
    if (!setting_flag(&written->withheld, &is_withheld, validation->error)) {
        fail_at(validation->error, &written->withheld.place,
                "withheld must be true or false; to give the secret, write secret in its place");
        return NULL;
    }
    if (!!written->secret.text + !!written->secret_file.text + is_withheld != 1) {
        fail_at(validation->error, &written->place,
                "%s needs exactly one of secret and secret_file%s", what,
                is_withheld ? ", in place of withheld" : "");
        return NULL;
    }
    if (written->secret_file.text)
        written->secret.text = read_secret_file(validation, &written->secret_file);
    return is_withheld ? invent_secret(validation, written) : written->secret.text;
}

static bool read_account(struct validation *validation, struct config_account *written,
                         struct catalog_account *account) {
    struct error *error = validation->error;
    if (!written)
        return true;
    const char *secret = read_secret(validation, written, "a CHAP account");
    if (!secret)
        return false;
    size_t length_bytes = strlen(secret);
    if (strlen(written->user.text) > CONFIG_CHAP_BYTES_MAX || length_bytes > CONFIG_CHAP_BYTES_MAX)
        return fail_at(error, &written->place,
                       "a CHAP user or secret is over the limit of %d bytes; shorten it",
                       CONFIG_CHAP_BYTES_MAX);
    if (written->secret_file.text &&
        (strchr(" \t", secret[0]) || strchr(" \t", secret[length_bytes - 1])))
        return fail_at(error, &written->secret_file.place,
                       "the secret in %.200s starts or ends with a space; remove the space or, if "
                       "it belongs there, give the secret in quotes as 'secret'",
                       written->secret_file.text);
    if (length_bytes < ADVISED_SECRET_BYTES)
        warn_at(&written->place,
                "the CHAP secret of '%.80s' is short, and easy to guess; use %d or more characters",
                written->user.text, ADVISED_SECRET_BYTES);
    *account = (struct catalog_account){.user = written->user.text, .secret = secret};
    return true;
}

static bool read_more_accounts(struct validation *validation,
                               struct config_authentication *authentication) {
    struct config_account *written = authentication->more_chap;
    size_t count = authentication->more_chap_count;
    if (count == 0)
        return true;
    if (!authentication->chap)
        return fail_at(validation->error, &written->place, "more_chap needs chap too; add it");
    if (!within_limit(validation, written, count, CONFIG_ACCOUNTS_MAX, "accounts in more_chap"))
        return false;
    struct catalog_account *accounts =
        arena_array(validation->config->arena, count, sizeof *accounts);
    if (!accounts)
        return fail_for_memory(validation->error);
    struct catalog_account *last = &authentication->account;
    for (size_t index = 0; index < count; last = &accounts[index++]) {
        if (!read_account(validation, &written[index], &accounts[index]))
            return false;
        last->next = &accounts[index];
    }
    return true;
}

bool validate_authentication(struct validation *validation,
                             struct config_authentication *authentication) {
    struct config_account *mutual = authentication->mutual_chap;
    if (mutual && !authentication->chap)
        return fail_at(validation->error, &mutual->place, "mutual_chap needs chap too; add it");
    if (authentication->chap_optional.text && !authentication->chap)
        return fail_at(validation->error, &authentication->chap_optional.place,
                       "chap_optional needs chap too; add it");
    if (!read_account(validation, authentication->chap, &authentication->account) ||
        !setting_flag(&authentication->chap_optional, &authentication->account.is_optional,
                      validation->error) ||
        !read_more_accounts(validation, authentication) ||
        !read_account(validation, mutual, &authentication->mutual_account))
        return false;
    /* RFC 7143, section 9.2.1: the target's own response could otherwise be replayed to it. */
    for (const struct catalog_account *account = &authentication->account; mutual && account;
         account = account->next)
        if (strcmp(account->secret, authentication->mutual_account.secret) == 0)
            return fail_at(validation->error, &mutual->place,
                           "chap and mutual_chap have the same secret; change one");
    return true;
}

static bool read_dhchap(struct validation *validation, struct config_account *written,
                        const char *key, struct catalog_account *account) {
    if (!written)
        return true;
    const char *secret = read_secret(validation, written, key);
    if (!secret)
        return false;
    const char *problem = dhchap_check_secret(secret);
    if (problem)
        return fail_at(validation->error, &written->place, "the secret %s%.200s %s",
                       written->secret_file.text ? "in " : "of ",
                       written->secret_file.text ? written->secret_file.text : key, problem);
    *account = (struct catalog_account){.user = key, .secret = secret};
    return true;
}

bool validate_dhchap(struct validation *validation, struct config_authentication *authentication) {
    struct config_account *mutual = authentication->mutual_chap;
    if (mutual && !authentication->chap)
        return fail_at(validation->error, &mutual->place, "mutual_dhchap needs dhchap too; add it");
    return read_dhchap(validation, authentication->chap, "dhchap", &authentication->account) &&
           read_dhchap(validation, mutual, "mutual_dhchap", &authentication->mutual_account);
}
