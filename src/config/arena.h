/* An arena: many allocations that are all freed at once. */
#pragma once

#include "base/error.h"

#include <stdarg.h>

struct arena;

struct arena *arena_create(void);
void arena_destroy(struct arena *arena); /* wipes the text first, because it may hold secrets */

/* These return NULL without memory. An array is zeroed, and not NULL even if it is empty. */
void *arena_array(struct arena *arena, size_t count, size_t element_bytes);
char *arena_format(struct arena *arena, const char *format, ...) PRINTF_LIKE(2);
char *arena_format_list(struct arena *arena, const char *format, va_list arguments);

/* "DIRECTORY/NAME", at a fraction of the cost of formatting it. */
char *arena_join(struct arena *arena, const char *directory, size_t directory_bytes,
                 const char *name);

/* As realloc, for a list that grows. It is neither zeroed nor wiped, so it must hold no text. */
void *arena_resize(struct arena *arena, void *memory, size_t size_bytes);

bool fail_for_memory(struct error *error);
