core_sources += files(
  'initiator/command.c',
  'initiator/login.c',
  'initiator/session.c',
  'target/connection.c',
  'target/descriptors.c',
  'target/login.c',
  'target/management.c',
  'target/reconfigure.c',
  'target/service.c',
  'target/task.c',
)
