core_sources += files(
  'backing.c',
  'backing_sync.c',
  'claim.c',
  'clone_file.c',
  'file.c',
  'file_io.c',
  'group_sync.c',
  'image_format.c',
  'ram.c',
  'sg_device.c',
  'state_file.c',
  'sysfs.c',
)

if has_rbd
  core_sources += files(
    'ceph/admission.c',
    'ceph/gateway.c',
    'ceph/heartbeat.c',
    'ceph/image.c',
    'ceph/image_io.c',
    'ceph/library.c',
    'ceph/membership.c',
    'ceph/probe.c',
    'ceph/record.c',
  )
else
  core_sources += files('ceph/absent.c')
endif
