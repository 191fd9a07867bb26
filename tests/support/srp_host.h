/* The SRP target over the rig's disk and a strict device, and hosts that write their information
 * units by hand on bare queue pairs. */
#pragma once

#include "srp/wire.h"
#include "support/iscsi_rig.h"
#include "support/pair_rig.h"

#define SRP_TEST_GUID UINT64_C(0x0002c90300a1b2c3)
enum { SRP_TEST_IU_BYTES = 8260, SRP_TEST_IMMEDIATE_OFFSET = 68, SRP_TEST_CHAP_HOST = 0xff };

struct srp_host {
    struct pair_end end;
    const char *address; /* to come from, if not the target's own */
    uint8_t login[SRP_LOGIN_BYTES];
    uint8_t *iu;            /* the next one to send */
    uint8_t *table, *data;  /* RIG_DISK_BYTES of data */
    uint32_t key, data_key; /* the first is for `table` */
    uint32_t credits;
    uint64_t tag;
    size_t taken_count; /* of received IUs */
};

int srp_rig_start(void **state);
int srp_rig_stop(void **state); /* ends every host, and fails on a leak or a violation */

/* A host with Linux's login request, not yet sent. Equal numbers are one port. */
struct srp_host *srp_host_create(uint8_t number, enum srp_multichannel_result others);
/* Returns 0, or the reason for the rejection. */
uint32_t srp_host_try_login(struct srp_host *host, size_t login_bytes);
struct srp_host *srp_host_log_in(uint8_t number, enum srp_multichannel_result others);

/* Each starts `iu` with a new tag. The second is a READ (16) or WRITE (16) with no descriptor. */
uint8_t *srp_host_start(struct srp_host *host, enum srp_opcode opcode);
uint8_t *srp_host_start_io(struct srp_host *host, bool writes, enum srp_format format,
                           uint32_t length_bytes);

/* Each fills `iu` with I/O between the starts of `data` and the disk, and returns its length.
 * Descriptors take the parts of `data` in reverse order. */
uint32_t srp_host_direct(struct srp_host *host, bool writes, uint32_t length_bytes);
uint32_t srp_host_indirect(struct srp_host *host, bool writes, uint32_t count,
                           uint32_t present_count, uint32_t descriptor_bytes);
uint32_t srp_host_immediate(struct srp_host *host, uint32_t length_bytes);
uint32_t srp_host_manage(struct srp_host *host, unsigned function, uint64_t task_tag);

void srp_host_post(struct srp_host *host, uint32_t length_bytes); /* without running the loop */
void srp_host_send(struct srp_host *host, uint32_t length_bytes);
const uint8_t *srp_host_receive(struct srp_host *host); /* NULL if nothing has come */

/* Each sends `iu`. The first returns its response. */
const uint8_t *srp_host_exchange(struct srp_host *host, uint32_t length_bytes);
void srp_host_expect_good(struct srp_host *host, uint32_t length_bytes);
void srp_host_expect_logout(struct srp_host *host, uint32_t length_bytes);
