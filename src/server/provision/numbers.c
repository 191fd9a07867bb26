#include "server/provision/numbers.h"

#include "block/peer_report.h"
#include "block/session.h"

#include <strings.h>

/* Some hosts see no LUN above this. */
enum { SMALL_NUMBER_MAX = 255 };

struct number_search {
    const struct provision_key *host;
    struct host_numbers *numbers;
};

static void note_withdrawn(void *context, uint16_t number) {
    struct host_numbers *numbers = context;
    if (numbers->uses[number] == NUMBER_UNUSED)
        numbers->uses[number] = NUMBER_WITHDRAWN;
}

static void ask_sessions(void *context, struct shard *shard) {
    const struct number_search *search = context;
    list_each (node, &shard->peers) {
        struct peer_report peer;
        if (peer_describe(container_of(node, struct peer, node), &peer) && peer.session &&
            peer.host_name && peer.target_name &&
            strcasecmp(peer.host_name, search->host->name) == 0 &&
            strcasecmp(peer.target_name, search->host->target) == 0)
            block_session_each_former_number(peer.session, note_withdrawn, search->numbers);
    }
}

static uint16_t freed_number(const struct host_numbers *numbers, size_t index) {
    return (uint16_t)json_integer_value(json_array_get(numbers->freed, index));
}

static bool find_lowest(const struct host_numbers *numbers, unsigned most, enum number_use use,
                        uint16_t *number) {
    for (unsigned each = numbers->least; each <= most; each++) {
        *number = (uint16_t)each;
        if (numbers->uses[each] == use)
            return true;
    }
    return false;
}

static bool find_oldest_freed(const struct host_numbers *numbers, unsigned most, uint16_t *number) {
    for (size_t index = 0; index < json_array_size(numbers->freed); index++) {
        *number = freed_number(numbers, index);
        if (*number >= numbers->least && *number <= most && numbers->uses[*number] == NUMBER_FREED)
            return true;
    }
    return false;
}

static bool choose_up_to(const struct host_numbers *numbers, unsigned most, uint16_t *number) {
    return find_lowest(numbers, most, NUMBER_UNUSED, number) ||
           find_oldest_freed(numbers, most, number) ||
           find_lowest(numbers, most, NUMBER_WITHDRAWN, number);
}

void mark_former_numbers(struct server *server, const struct provision_key *host,
                         struct host_numbers *numbers) {
    for (size_t index = 0; index < json_array_size(numbers->freed); index++)
        if (numbers->uses[freed_number(numbers, index)] == NUMBER_UNUSED)
            numbers->uses[freed_number(numbers, index)] = NUMBER_FREED;
    server_for_each_shard(server, ask_sessions, &(struct number_search){host, numbers});
}

bool choose_number(const struct host_numbers *numbers, uint16_t *number) {
    return choose_up_to(numbers, SMALL_NUMBER_MAX, number) ||
           choose_up_to(numbers, numbers->most, number);
}
