/* A pool of page-aligned buffers for one connection, cut from one mapping so that an adapter can
 * register it whole. Memory is zero at first and resident only once used; low addresses are reused
 * first. */
#pragma once

#include "base/list.h"

#define POOL_SMALL_BYTES (32 * KIB) /* buffers up to this size have room of their own */
#define POOL_ROW_BYTES (256 * KIB)  /* the first row is kept for small buffers */
#define POOL_BYTES_MIN (2 * POOL_ROW_BYTES)

struct pool;

struct pool_waiter {
    void (*granted)(struct pool_waiter *waiter, uint8_t *buffer); /* from inside a pool_give */
    size_t size_bytes;
    struct list_node node;
};

/* `size_bytes` is a multiple of POOL_ROW_BYTES, at least POOL_BYTES_MIN. NULL without memory. */
struct pool *pool_create(size_t size_bytes);
void pool_destroy(struct pool *pool);

uint8_t *pool_memory(const struct pool *pool);
size_t pool_bytes(const struct pool *pool);
size_t pool_used_bytes(const struct pool *pool);
size_t pool_most_used_bytes(const struct pool *pool);
size_t pool_largest_bytes(const struct pool *pool); /* the most that one request may ask for */

/* Returns a buffer of 1 to pool_largest_bytes, or NULL. On NULL a `waiter`, if given, is queued.
 * Small and large requests wait in separate queues, each in order, so a small request can overtake
 * a large one. */
uint8_t *pool_take(struct pool *pool, size_t size_bytes, struct pool_waiter *waiter);
void pool_give(struct pool *pool, uint8_t *buffer, size_t size_bytes);
void pool_cancel(struct pool *pool, struct pool_waiter *waiter); /* may grant those behind it */

/* Returns unused rows to the system. Not for a pool that an adapter has registered. */
void pool_trim(struct pool *pool);
