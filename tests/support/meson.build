support_sources += files(
  'crowd.c',
  'iscsi_rig.c',
  'nvme_host.c',
  'nvme_host_rdma.c',
  'nvme_host_tcp.c',
  'nvme_rig.c',
  'nvme_store.c',
  'pair_rig.c',
  'rpc_rig.c',
  'srp_host.c',
  'export_rig.c',
)
