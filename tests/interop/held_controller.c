/* held_controller PORT SUBSYSTEM HOST FIFO: an NVMe/TCP controller on loopback that never retries
 * or reconnects. It answers each line of the FIFO with one line, about namespace 1:
 *
 *   id                 The controller's id
 *   state              The ANA state
 *   write LBA VALUE    "good", or the status
 *   read LBA           The block's first byte, or the status
 *   reserve            Registers, and takes a Write Exclusive reservation, both persistent
 *   register           Registers, without PTPL
 *   unregister
 */
#include "nvme/wire.h"

#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BLOCK_BYTES = 512, CAPSULE_BYTES = NVME_PDU_COMMON_BYTES + NVME_ENTRY_BYTES, KEY = 0xdef };

static uint8_t entry[NVME_ENTRY_BYTES], data[PAGE_BYTES];
static uint64_t result;
static int admin_fd, io_fd;
static uint16_t controller_id = NVME_ANY_CONTROLLER;

static void receive(int fd, uint8_t *bytes, size_t length_bytes) {
    if (length_bytes && recv(fd, bytes, length_bytes, MSG_WAITALL) != (ssize_t)length_bytes)
        errx(1, "the connection has ended");
}

static void send_pdu(int fd, uint8_t *pdu, uint8_t type, uint8_t header_bytes,
                     uint32_t data_bytes) {
    pdu[NVME_PDU_TYPE] = type;
    pdu[NVME_PDU_HEADER_LENGTH] = header_bytes;
    pdu[NVME_PDU_DATA_START] = data_bytes ? header_bytes : 0;
    put_le32(pdu + NVME_PDU_LENGTH, header_bytes + data_bytes);
    if (send(fd, pdu, header_bytes + data_bytes, MSG_NOSIGNAL) < 0)
        err(1, "cannot send");
}

static void prepare(uint8_t opcode, uint32_t nsid) {
    memset(entry, 0, sizeof entry);
    memset(data, 0, sizeof data);
    entry[NVME_OPCODE] = opcode;
    entry[NVME_FLAGS] = NVME_POINTER_IS_SGL;
    put_le32(entry + NVME_NSID, nsid);
}

/* Runs `entry`, with `data` going one way or the other, and returns its status. */
static unsigned run(int fd, uint32_t out_bytes, uint32_t in_bytes) {
    uint8_t pdu[CAPSULE_BYTES + sizeof data] = {0};
    entry[NVME_SGL_TYPE] = out_bytes ? NVME_SGL_IN_CAPSULE : NVME_SGL_TRANSPORT;
    put_le32(entry + NVME_SGL_LENGTH, out_bytes + in_bytes);
    memcpy(pdu + NVME_PDU_COMMON_BYTES, entry, sizeof entry);
    memcpy(pdu + CAPSULE_BYTES, data, out_bytes);
    send_pdu(fd, pdu, NVME_PDU_COMMAND, CAPSULE_BYTES, out_bytes);
    for (receive(fd, pdu, NVME_PDU_SHORT_BYTES); pdu[NVME_PDU_TYPE] == NVME_PDU_CONTROLLER_DATA;
         receive(fd, pdu, NVME_PDU_SHORT_BYTES))
        receive(fd, data, min32(get_le32(pdu + NVME_PDU_DATA_LENGTH), in_bytes));
    const uint8_t *completion = pdu + NVME_PDU_COMMON_BYTES;
    result = get_le64(completion + NVME_COMPLETION_RESULT);
    return get_le16(completion + NVME_COMPLETION_STATUS) >> 1 & NVME_STATUS_MASK;
}

static int connect_queue(char **arguments, uint16_t id) {
    uint8_t pdu[NVME_PDU_INITIALIZE_BYTES] = {0};
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)strtol(arguments[1], NULL, 10)),
                                  .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (struct sockaddr *)&address, sizeof address) != 0)
        err(1, "cannot connect");
    send_pdu(fd, pdu, NVME_PDU_INITIALIZE_REQUEST, sizeof pdu, 0);
    receive(fd, pdu, sizeof pdu);
    prepare(NVME_FABRICS, NVME_CONNECT);
    put_le16(entry + NVME_CONNECT_QUEUE_ID, id);
    put_le16(entry + NVME_CONNECT_QUEUE_SIZE, NVME_ADMIN_ENTRIES - 1);
    data[NVME_CONNECT_HOST_ID] = 1;
    put_le16(data + NVME_CONNECT_CONTROLLER_ID, controller_id);
    strncpy((char *)data + NVME_CONNECT_SUBSYSTEM_NQN, arguments[2], NVME_NQN_FIELD_BYTES - 1);
    strncpy((char *)data + NVME_CONNECT_HOST_NQN, arguments[3], NVME_NQN_FIELD_BYTES - 1);
    if (run(fd, NVME_CONNECT_DATA_BYTES, 0))
        errx(1, "Connect was refused");
    controller_id = (uint16_t)result;
    return fd;
}

static void enable(void) {
    prepare(NVME_FABRICS, NVME_PROPERTY_SET);
    put_le32(entry + NVME_PROPERTY_OFFSET, NVME_CC);
    put_le32(entry + NVME_PROPERTY_VALUE, NVME_CC_ENTRY_SIZES | NVME_CC_ENABLE);
    if (run(admin_fd, 0, 0))
        errx(1, "cannot enable the controller");
}

static const char *ana_state(void) {
    prepare(NVME_GET_LOG_PAGE, 0);
    put_le32(entry + NVME_DWORD_10, NVME_LOG_ANA | (sizeof data / 4 - 1) << 16);
    run(admin_fd, 0, sizeof data);
    switch (data[NVME_ANA_HEADER_BYTES + NVME_ANA_STATE]) {
    case NVME_ANA_STATE_OPTIMIZED:
        return "optimized";
    case NVME_ANA_STATE_INACCESSIBLE:
        return "inaccessible";
    case NVME_ANA_STATE_CHANGE:
        return "change";
    default:
        return "other";
    }
}

static unsigned change_reservation(uint8_t opcode, uint32_t action, uint64_t key,
                                   uint64_t new_key) {
    prepare(opcode, 1);
    put_le32(entry + NVME_DWORD_10, action);
    put_le64(data, key);
    put_le64(data + 8, new_key);
    return run(io_fd, 16, 0);
}

static unsigned perform_io(const char *line) {
    enum { UNREGISTER = 1, WRITE_EXCLUSIVE = 1 << 8 };
    const uint32_t persist = UINT32_C(3) << 30;
    if (strcmp(line, "unregister\n") == 0)
        return change_reservation(NVME_RESERVATION_REGISTER, UNREGISTER, KEY, 0);
    if (strcmp(line, "register\n") == 0)
        return change_reservation(NVME_RESERVATION_REGISTER, 0, 0, KEY);
    if (strcmp(line, "reserve\n") == 0) {
        unsigned status = change_reservation(NVME_RESERVATION_REGISTER, persist, 0, KEY);
        return status ? status
                      : change_reservation(NVME_RESERVATION_ACQUIRE, WRITE_EXCLUSIVE, KEY, 0);
    }
    char *value;
    bool writes = line[0] == 'w';
    prepare(writes ? NVME_WRITE : NVME_READ, 1);
    put_le64(entry + NVME_IO_LBA, strtoull(line + strcspn(line, " "), &value, 10));
    memset(data, (int)strtol(value, NULL, 10), BLOCK_BYTES);
    return run(io_fd, writes ? BLOCK_BYTES : 0, writes ? 0 : BLOCK_BYTES);
}

static void answer(const char *line) {
    if (strcmp(line, "id\n") == 0) {
        printf("%u\n", controller_id);
    } else if (strcmp(line, "state\n") == 0) {
        puts(ana_state());
    } else {
        unsigned status = perform_io(line);
        if (status)
            printf("%#x\n", status);
        else if (strncmp(line, "read", 4) == 0)
            printf("%u\n", data[0]);
        else
            puts("good");
    }
}

int main(int argc, char **argv) {
    /* Opened for writing too, the FIFO does not end with each writer. */
    FILE *input = argc == 5 ? fopen(argv[4], "r+") : NULL;
    if (!input)
        errx(2, "usage: see the top of held_controller.c");
    setlinebuf(stdout);
    admin_fd = connect_queue(argv, 0);
    enable();
    io_fd = connect_queue(argv, 1);
    puts("connected");
    for (char line[64]; fgets(line, sizeof line, input);)
        answer(line);
    return fclose(input);
}
