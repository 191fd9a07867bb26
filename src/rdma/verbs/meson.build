core_sources += files(
  'async_events.c',
  'beside_tcp.c',
  'changes.c',
  'connection.c',
  'device.c',
  'find.c',
  'pair.c',
  'queues.c',
  'removal.c',
  'wakeup.c',
)
