core_sources += files(
  'discovery.c',
  'handle.c',
  'link.c',
  'lun_list.c',
  'options.c',
  'queue.c',
  'scsi_disk.c',
  'scsi_piece.c',
  'scsi_probe.c',
  'scsi_route.c',
  'scsi_status.c',
  'url.c',
  'waiting.c',
  'nfs_file.c',
  'nfs_queue.c',
  'nfs_route.c',
)

# Those that define the functions of penstock.h.
public_sources = files('handle.c', 'queue.c', 'waiting.c')
