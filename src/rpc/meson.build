core_sources += files(
  'chunks.c',
  'connection.c',
  'dispatch.c',
  'message.c',
  'rdma_server.c',
  'tcp_server.c',
  'reply_cache.c',
  'rpcbind.c',
  'client.c',
  'client_transport.c',
  'rdma_client.c',
  'tcp_client.c',
)
