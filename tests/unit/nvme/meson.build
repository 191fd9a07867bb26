# One line for each NAME_test.c. With scsi_rig, a test can put SCSI hosts on the same disks.
nvme_tests = [
  'authentication',
  'rdma',
  'nvme_admin',
  'nvme_bad_input',
  'nvme_controller',
  'nvme_end_controller',
  'nvme_events',
  'nvme_held',
  'nvme_limits',
  'nvme_lost_controller',
  'rdma_failures',
]

# The same, for tests that start threads of their own or use file stores.
threaded_nvme_tests = [
  'nvme_controller_ids',
  'nvme_gateways',
  'nvme_resend',
  'reservations',
  'shared_disk',
  'nvme_fused',
  'nvme_io',
  'nvme_shards',
]

foreach name : nvme_tests
  test_programs += executable(name + '_test', name + '_test.c',
    dependencies: [scsi_rig, test_dependency])
endforeach
foreach name : threaded_nvme_tests
  threaded_test_programs += executable(name + '_test', name + '_test.c',
    dependencies: [scsi_rig, test_dependency])
endforeach

# These give the client socket pairs in place of TCP.
foreach name : ['nvme_bad_target', 'nvme_client']
  test_programs += executable(name + '_test', name + '_test.c', 'mock_controller.c',
    dependencies: test_dependency,
    link_args: '-Wl,--wrap=socket_connect,--wrap=socket_is_retransmitting')
endforeach
