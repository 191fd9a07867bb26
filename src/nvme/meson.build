core_sources += files(
  'dhchap.c',
  'dhchap_host.c',
  'dhchap_secret.c',
  'pdu_stream.c',
)

core_sources += files(
  'host/association.c',
  'host/events.c',
  'host/keep_alive.c',
  'host/login.c',
  'host/queue.c',
  'host/rdma.c',
  'host/tcp.c',
)
