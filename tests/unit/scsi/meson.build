scsi_rig = declare_dependency(
  link_with: static_library('scsi_rig', 'fake_cluster.c', 'rig.c', dependencies: test_base),
  dependencies: test_base,
)

foreach name : [
  'front_end', 'range_lock', 'scsi_copy', 'scsi_disk', 'scsi_limits', 'scsi_live', 'scsi_order',
  'scsi_reservation', 'scsi_task', 'stored_versions', 'stress', 'windows',
]
  test_programs += executable(name + '_test', name + '_test.c', dependencies: scsi_rig)
endforeach
foreach name : ['freeze', 'snapshot', 'throttle']
  test_programs += executable(name + '_test', name + '_test.c', dependencies: scsi_rig)
endforeach
foreach name : ['scsi_gateways', 'scsi_passthrough', 'scsi_shards']
  threaded_test_programs += executable(name + '_test', name + '_test.c', dependencies: scsi_rig)
endforeach
