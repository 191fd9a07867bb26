executable('yardstick', 'yardstick.c', c_args: '-Wno-sign-compare', build_by_default: false)
shared_module('call_counter', 'call_counter.c', c_args: ['-U_FORTIFY_SOURCE', '-fno-builtin'],
  build_by_default: false)
executable('nfs_create', 'nfs_create.c', c_args: '-Wno-unused-parameter',
  dependencies: meson.get_compiler('c').find_library('nfs', required: false, disabler: true),
  build_by_default: false)
executable('nfs_metadata', 'nfs_metadata.c', include_directories: include_roots,
  build_by_default: false)
executable('offload', '../tests/interop/offload.c',
  dependencies: dependency('libiscsi', required: false, disabler: true), build_by_default: false)
executable('buffer_reads', 'buffer_reads.c', dependencies: client_dependency,
  build_by_default: false)
executable('lock_times', 'lock_times.c', dependencies: dependency('threads'),
  build_by_default: false)
executable('steady_writer', '../tests/interop/steady_writer.c', '../src/base/clock.c',
  include_directories: include_directories('../src'),
  dependencies: dependency('threads'),
  build_by_default: false,
)
