/* by_handle PORT CALL ARGUMENT...: makes one version 3 call through libnfs, on loopback. Handles
 * are given and printed in hexadecimal, so that a script can keep one for as long as it likes. A
 * call that the server refuses prints the status and exits 1.
 *
 *   mount PATH               prints the export's handle
 *   lookup DIRECTORY NAME    prints the entry's handle
 *   read FILE                prints the first 4 KiB
 *   write FILE TEXT          writes at the start, durably
 *   truncate FILE BYTES
 *   remove DIRECTORY NAME
 *   rename DIRECTORY NAME    to "renamed"
 */
#include <sys/time.h>

#include <nfsc/libnfs.h>

#include <err.h>
#include <nfsc/libnfs-raw-mount.h>
#include <nfsc/libnfs-raw-nfs.h>
#include <nfsc/libnfs-raw.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct rpc_context *rpc;
static bool is_answered;

static void print_handle(const char *bytes, unsigned length_bytes) {
    for (unsigned i = 0; i < length_bytes; i++)
        printf("%02x", (unsigned char)bytes[i]);
    putchar('\n');
}

static nfs_fh3 parse_handle(const char *text) {
    static char bytes[NFS3_FHSIZE];
    nfs_fh3 handle = {.data.data_val = bytes};
    for (; text[0] && text[1] && handle.data.data_len < sizeof bytes; text += 2)
        bytes[handle.data.data_len++] = (char)strtol((char[]){text[0], text[1], 0}, NULL, 16);
    return handle;
}

static void connected(struct rpc_context *context, int status, void *data, void *call) {
    if (status != RPC_STATUS_SUCCESS)
        errx(2, "%s", data ? (char *)data : "no answer");
    is_answered = true;
}

static void answered(struct rpc_context *context, int status, void *data, void *call) {
    connected(context, status, data, call);
    int code = *(int *)data; /* every result starts with its status */
    if (code != 0) {
        puts(strcmp(call, "mount") == 0 ? mountstat3_to_str(code) : nfsstat3_to_str(code));
        exit(1);
    }
    if (strcmp(call, "mount") == 0) {
        fhandle3 *handle = &((mountres3 *)data)->mountres3_u.mountinfo.fhandle;
        print_handle(handle->fhandle3_val, handle->fhandle3_len);
    } else if (strcmp(call, "lookup") == 0) {
        nfs_fh3 *handle = &((LOOKUP3res *)data)->LOOKUP3res_u.resok.object;
        print_handle(handle->data.data_val, handle->data.data_len);
    } else if (strcmp(call, "read") == 0) {
        READ3resok *result = &((READ3res *)data)->READ3res_u.resok;
        printf("%.*s", (int)result->data.data_len, result->data.data_val);
    }
}

static void await(int queueing_result) {
    if (queueing_result != 0)
        errx(2, "%s", rpc_get_error(rpc));
    for (is_answered = false; !is_answered;) {
        struct pollfd socket = {rpc_get_fd(rpc), (short)rpc_which_events(rpc), 0};
        if (poll(&socket, 1, 60000) != 1 || rpc_service(rpc, socket.revents) != 0)
            errx(2, "no answer");
    }
}

static int send_call(char *call, char *subject, char *text) {
    if (strcmp(call, "mount") == 0)
        return rpc_mount3_mnt_async(rpc, answered, subject, call);
    nfs_fh3 handle = parse_handle(subject);
    unsigned length_bytes = (unsigned)strlen(text);
    if (strcmp(call, "lookup") == 0)
        return rpc_nfs3_lookup_async(rpc, answered, &(LOOKUP3args){{handle, text}}, call);
    if (strcmp(call, "remove") == 0)
        return rpc_nfs3_remove_async(rpc, answered, &(REMOVE3args){{handle, text}}, call);
    if (strcmp(call, "rename") == 0)
        return rpc_nfs3_rename_async(rpc, answered,
                                     &(RENAME3args){{handle, text}, {handle, "renamed"}}, call);
    if (strcmp(call, "read") == 0)
        return rpc_nfs3_read_async(rpc, answered, &(READ3args){handle, 0, 4096}, call);
    if (strcmp(call, "write") == 0) {
        WRITE3args arguments = {handle, 0, length_bytes, FILE_SYNC, {length_bytes, text}};
        return rpc_nfs3_write_async(rpc, answered, &arguments, call);
    }
    if (strcmp(call, "truncate") == 0) {
        SETATTR3args arguments = {.object = handle,
                                  .new_attributes.size = {1, {strtoull(text, NULL, 10)}}};
        return rpc_nfs3_setattr_async(rpc, answered, &arguments, call);
    }
    errx(2, "no such call: %s", call);
}

int main(int argc, char **argv) {
    if (argc < 4)
        errx(2, "usage: by_handle PORT CALL ARGUMENT...");
    rpc = rpc_init_context();
    await(rpc_connect_async(rpc, "127.0.0.1", (int)strtol(argv[1], NULL, 10), connected, NULL));
    await(send_call(argv[2], argv[3], argc > 4 ? argv[4] : ""));
    rpc_destroy_context(rpc);
    return 0;
}
