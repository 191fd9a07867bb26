# One sorted line for each NAME_test.c.
unit_tests = [
  'client_block',
  'cold_copy',
  'config_print',
  'dhchap',
  'digest',
  'power_loss',
  'url',
  'srp_initiator',
  'rpc_callback',
  'rpc_rdma',
  'rpc_tcp',
  'host',
  'iscsi_limits',
  'iscsi_login',
  'iscsi_tcp',
  'iser_target',
  'iwarp',
  'port_mapper',
  'iwarp_segments',
  'pool',
  'provider',
  'socket',
  'spin',
  'srp_target',
  'stream',
  'strict',
  'text',
]

# The same, for tests that start threads.
threaded_unit_tests = [
  'store',
  'group_sync',
  'log',
  'loop',
  'placement',
  'worker_limits',
]

foreach name : unit_tests
  test_programs += executable(name + '_test', name + '_test.c', dependencies: test_dependency)
endforeach
foreach name : threaded_unit_tests
  threaded_test_programs += executable(name + '_test', name + '_test.c',
    dependencies: test_dependency)
endforeach

foreach name : ['channel_failure', 'ledger_rules']
  test_programs += executable(name + '_test', name + '_test.c', 'channel_rig.c',
    dependencies: test_dependency)
endforeach

# These give the client socket pairs in place of TCP.
foreach name : ['client_arrays', 'client_bad_target', 'client_limits', 'client_recovery']
  test_programs += executable(name + '_test', name + '_test.c', 'mock_target.c',
    dependencies: test_dependency, link_args: '-Wl,--wrap=socket_connect')
endforeach

client_command_sources = []
foreach name : [
  'bench', 'bench_load', 'client', 'options', 'copy/changes', 'copy/compare', 'copy/copy', 'copy/io',
  'copy/job', 'copy/open', 'copy/progress', 'copy/reader', 'copy/remote', 'copy/replace',
]
  client_command_sources += files('../../src/cli' / name + '.c')
endforeach

# These run the client and a server in one process, on simulated adapters.
foreach name : ['client_buffers', 'client_origin']
  threaded_test_programs += executable(name + '_test', name + '_test.c', 'client_rig.c',
    dependencies: adapters_dependency)
endforeach
test_programs += executable('copy_buffers_test', 'copy_buffers_test.c', 'client_rig.c',
  client_command_sources, dependencies: adapters_dependency)

test_programs += executable('spare_memory_test', 'spare_memory_test.c',
  dependencies: test_dependency, link_args: '-Wl,--wrap=getrlimit64,--wrap=open64,--wrap=mmap64')

trace_wrappers = []
foreach function : [
  'reactors_count', 'reactors_for_each', 'control_request_backlog_bytes',
  'control_request_finish', 'control_request_send',
  'block_list_commands', 'block_trace',
]
  trace_wrappers += '-Wl,--wrap=' + function
endforeach
test_programs += executable('trace_test', 'trace_test.c', dependencies: test_dependency,
  link_args: trace_wrappers)

if has_rbd
  threaded_test_programs += executable('ceph_extent_test', 'ceph_extent_test.c',
    dependencies: test_dependency)
endif

subdir('scsi')
subdir('nvme')
subdir('nfs')
