/* Chooses the data mover for a new session. */
#include "iscsi/initiator/session.h"

struct initiator *iscsi_initiator_connect(const struct initiator_request *request,
                                          const struct iscsi_initiator_options *options,
                                          struct error *error) {
    return request->provider ? iscsi_connect_iser(request, options, error)
                             : iscsi_connect_tcp(request, options, error);
}
