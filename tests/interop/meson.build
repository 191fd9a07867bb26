# One sorted line for each NAME.c that a script runs as $BUILD/tests/interop/NAME.
foreach name : [
  'admin_queues',
  'every_size',
  'file_exercise',
  'busy_host',
  'held_controller',
  'crowd',
  'without_io_uring',
  'library_user',
  'nlm_client',
  'nvme_user',
  'ordered_writer',
  'seeded_files',
  'seeded_locks',
  'steady_writer',
]
  interop_programs += executable(name, name + '.c', dependencies: test_dependency)
endforeach

interop_programs += executable('libnfs_exercise', 'libnfs_exercise.c',
  dependencies: [test_dependency, dependency('libnfs')])
interop_programs += executable('by_handle', 'by_handle.c',
  dependencies: [test_dependency, dependency('libnfs')])
interop_programs += executable('held_session', 'held_session.c', dependencies: dependency('libiscsi'))
interop_programs += executable('offload', 'offload.c', dependencies: dependency('libiscsi'))
interop_programs += shared_module('held_sync', 'held_sync.c', name_prefix: '')
