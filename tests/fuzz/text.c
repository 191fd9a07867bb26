/* The first byte says what the rest is: 0 to 2 for a file to import, 3 for a configuration and 4
 * for a URL. */
#include "client/common/url.h"
#include "config/import/import.h"
#include "config/load/load.h"
#include "fuzz/targets.h"

#include <string.h>

enum { CONFIGURATION = IMPORT_EXPORTS + 1, URL, KINDS };

/* What an input includes, or takes a secret from, must lie in our own directory. */
static void confine(char *text) {
    static const char *const words[] = {"include", "_file"};
    for (size_t i = 0; i < array_length(words); i++)
        for (char *at = text; (at = strcasestr(at, words[i]));)
            for (at++; *at && *at != '\n'; at++)
                if (*at == '/' || *at == '%' || *at == '\\')
                    *at = '_';
}

static void import_file(enum import_format format) {
    struct error error;
    struct import *import = import_read(format, "input", &error);
    if (!import)
        return;
    FILE *out = fopen("output", "w");
    require(import_write(import, out));
    fclose(out);
    import_destroy(import);
}

void fuzz_text(struct input input) {
    static struct url url;
    struct client_options defaults;
    struct error error;
    unsigned kind = input_byte(&input) % KINDS;
    char *text = calloc(1, input.length_bytes + 1);
    confine(memcpy(text, input.bytes, input.length_bytes));
    harness_directory();
    FILE *file = fopen("input", "w");
    fwrite(text, 1, input.length_bytes, file);
    fclose(file);
    if (kind == URL) {
        client_options_init(&defaults);
        url_parse(&url, text, &defaults, &error);
    } else if (kind == CONFIGURATION) {
        struct config *config = config_load("input", &error);
        if (config)
            config_destroy(config);
    } else {
        import_file(kind);
    }
    free(text);
}
