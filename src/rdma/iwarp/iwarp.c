/* The built-in iWARP's providers. They hold only two settings, so there is one static provider for
 * each combination. */
#include "rdma/iwarp/pair.h"

static void destroy_nothing(UNUSED struct provider *provider) {
}

static struct iwarp_provider providers[2][2] = {
    {{{"built-in iWARP", iwarp_listen, iwarp_dial, destroy_nothing}, false, false},
     {{"built-in iWARP", iwarp_listen, iwarp_dial, destroy_nothing}, false, true}},
    {{{"built-in iWARP", iwarp_listen, iwarp_dial, destroy_nothing}, true, false},
     {{"built-in iWARP", iwarp_listen, iwarp_dial, destroy_nothing}, true, true}},
};

struct provider *iwarp_provider(bool asks_for_crc) {
    return &providers[asks_for_crc][false].provider;
}

struct provider *iwarp_privileged_provider(bool asks_for_crc) {
    return &providers[asks_for_crc][true].provider;
}
