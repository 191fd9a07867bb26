#include "config/arena.h"

#include "base/list.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct arena {
    struct list blocks;
};

struct arena_block {
    struct list_node node;
    size_t capacity_bytes;
    bool is_list; /* from arena_resize, so it holds no secret */
    _Alignas(max_align_t) uint8_t memory[];
};

struct arena *arena_create(void) {
    struct arena *arena = malloc(sizeof *arena);
    if (arena)
        list_init(&arena->blocks);
    return arena;
}

static void free_block(struct arena_block *block) {
    if (!block->is_list)
        explicit_bzero(block->memory, block->capacity_bytes);
    free(block);
}

void arena_destroy(struct arena *arena) {
    for (struct list_node *node; (node = list_pop(&arena->blocks));)
        free_block(container_of(node, struct arena_block, node));
    free(arena);
}

void *arena_array(struct arena *arena, size_t count, size_t element_bytes) {
    struct arena_block *block = calloc(1, sizeof *block + count * element_bytes);
    if (!block)
        return NULL;
    block->capacity_bytes = count * element_bytes;
    list_append(&arena->blocks, &block->node);
    return block->memory;
}

void *arena_resize(struct arena *arena, void *memory, size_t size_bytes) {
    struct arena_block *old = memory ? container_of(memory, struct arena_block, memory) : NULL;
    if (old && size_bytes <= old->capacity_bytes)
        return memory;
    /* Doubling keeps a list that grows by one entry at a time from being copied each time. */
    size_t capacity_bytes = max_size(size_bytes, old ? 2 * old->capacity_bytes : 0);
    if (old)
        list_remove(&old->node);
    struct arena_block *block = realloc(old, sizeof *block + capacity_bytes);
    if (!block) {
        if (old)
            list_append(&arena->blocks, &old->node);
        return NULL;
    }
    *block = (struct arena_block){.capacity_bytes = capacity_bytes, .is_list = true};
    list_append(&arena->blocks, &block->node);
    return block->memory;
}

char *arena_join(struct arena *arena, const char *directory, size_t directory_bytes,
                 const char *name) {
    size_t name_bytes = strlen(name) + 1;
    char *path = arena_array(arena, directory_bytes + 1 + name_bytes, 1);
    if (path) {
        memcpy(path, directory, directory_bytes);
        path[directory_bytes] = '/';
        memcpy(path + directory_bytes + 1, name, name_bytes);
    }
    return path;
}

char *arena_format_list(struct arena *arena, const char *format, va_list arguments) {
    va_list trial;
    va_copy(trial, arguments);
    size_t size_bytes = (size_t)vsnprintf(NULL, 0, format, trial) + 1;
    va_end(trial);
    char *text = arena_array(arena, size_bytes, 1);
    if (text)
        (void)vsnprintf(text, size_bytes, format, arguments);
    return text;
}

char *arena_format(struct arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = arena_format_list(arena, format, arguments);
    va_end(arguments);
    return text;
}

bool fail_for_memory(struct error *error) {
    return fail(error, ENOMEM, "there is not enough memory");
}
