# One line for each NAME_test.c. With scsi_rig, a test can put SCSI hosts on the same disks.
nvme_tests = [
  'rdma',
]

# The same, for tests that start threads of their own or use file stores.
threaded_nvme_tests = [
]

foreach name : nvme_tests
  test_programs += executable(name + '_test', name + '_test.c',
    dependencies: [test_dependency, scsi_rig])
endforeach
foreach name : threaded_nvme_tests
  threaded_test_programs += executable(name + '_test', name + '_test.c',
    dependencies: [test_dependency, scsi_rig])
endforeach
