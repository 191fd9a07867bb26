#include "base/secret_file.h"

#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum { FIRST_LINE_BYTES_MAX = 511 };

/* Ends the first line that is not empty, and returns it. NULL if the content breaks the rule. */
static const char *find_secret(char *content, size_t length_bytes, enum secret_file_rule rule) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    if (strlen(content) != length_bytes)
        return NULL; /* a zero byte, as in UTF-16 */
    char *line = content;
    if (strncmp(line, byte_order_mark, strlen(byte_order_mark)) == 0)
        line += strlen(byte_order_mark);
    line += strspn(line, "\r\n");
    char *end = line + strcspn(line, "\r\n");
    bool has_more_text = end[strspn(end, "\r\n \t")] != '\0';
    if (end == line || (rule == SECRET_ALONE && has_more_text))
        return NULL;
    *end = '\0';
    return line;
}

enum secret_file_result secret_file_read(struct secret_file *file, const char *path,
                                         enum secret_file_rule rule, struct error *error) {
    FILE *stream = fopen(path, "re");
    if (!stream) {
        if (strstr(path, "DHHC-1:")) /* how every DH-HMAC-CHAP secret begins */
            fail(error, errno, "a secret stands where the name of its file belongs");
        else
            fail_errno(error, "cannot open %s", path);
        return SECRET_FILE_UNOPENED;
    }
    /* One byte past the limit shows that the file is too large. */
    size_t wanted_bytes = rule == SECRET_ALONE ? SECRET_FILE_BYTES_MAX + 1 : FIRST_LINE_BYTES_MAX;
    size_t length_bytes = fread(file->content, 1, wanted_bytes, stream);
    bool is_read = !ferror(stream) || fail_errno(error, "cannot read %s", path);
    (void)fclose(stream);
    if (!is_read)
        return SECRET_FILE_UNREADABLE;
    if (length_bytes > SECRET_FILE_BYTES_MAX) {
        fail(error, EFBIG, "%s is larger than the limit of %s", path,
             size_text(SECRET_FILE_BYTES_MAX).text);
        return SECRET_FILE_UNREADABLE;
    }
    file->content[length_bytes] = '\0';
    file->secret = find_secret(file->content, length_bytes, rule);
    return file->secret ? SECRET_FILE_GOOD : SECRET_FILE_MALFORMED;
}

bool secret_file_is_public(const char *path) {
    struct stat file;
    return stat(path, &file) == 0 && S_ISREG(file.st_mode) && file.st_mode & S_IROTH;
}
