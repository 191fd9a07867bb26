version: 1
disks:
- {name: "tape", passthrough: "/dev/sda"}
- name: "scratch"
  ram: "16M"
  block_size: 512
  vendor: "LIO-ORG"
  product: "scratch"
  revision: "4.0"
  serial: "5ce8d182-4bea-40d2-a776-95ff208271c2"
  serial_nul: true
  designators:
  - {naa: "60014055ce8d1824bea40d2a77695ff2"}
  - {t10: "LIO-ORG scratch:5ce8d182-4bea-40d2-a776-95ff208271c2", bytes: 53}
  - {lu_group: 0}
- name: "golden"
  path: "/dev/ram3"
  block_size: 512
  read_only: true
  vendor: "LIO-ORG"
  product: "golden"
  revision: "4.0"
  serial: "ddde811b-f94e-44e4-b431-f2b659c5d95c"
  serial_nul: true
  designators:
  - {naa: "6001405ddde811bf94e44e4b431f2b65"}
  - {t10: "LIO-ORG golden:ddde811b-f94e-44e4-b431-f2b659c5d95c", bytes: 52}
  - {lu_group: 0}
- name: "logs"
  path: "/srv/disks/logs.img"
  capacity: "32M"
  write_cache: false
  block_size: 4096
  vendor: "LIO-ORG"
  product: "FILEIO"
  revision: "4.0"
  serial: "6d190349-253e-479d-ab88-b096821644c2"
  serial_nul: true
  designators:
  - {naa: "60014056d190349253e479dab88b0968"}
  - {t10: "LIO-ORG FILEIO:6d190349-253e-479d-ab88-b096821644c2", bytes: 52}
  - {lu_group: 0}
- name: "virtual-machines-01"
  path: "/srv/disks/vm.img"
  capacity: "64M"
  block_size: 512
  vendor: "LIO-ORG"
  product: "virtual-machine"
  revision: "4.0"
  serial: "86de44bf-7341-47d0-ab4b-2c67bee09159"
  serial_nul: true
  designators:
  - {naa: "600140586de44bf734147d0ab4b2c67b"}
  - {t10: "LIO-ORG virtual-machine:86de44bf-7341-47d0-ab4b-2c67bee09159", bytes: 61}
  - {lu_group: 0}
- name: "database"
  path: "/dev/ram2"
  block_size: 512
  vendor: "LIO-ORG"
  product: "database"
  revision: "4.0"
  serial: "d512f80e-56c3-4935-8384-f4122df6fb68"
  serial_nul: true
  designators:
  - {naa: "6001405d512f80e56c349358384f4122"}
  - {t10: "LIO-ORG database:d512f80e-56c3-4935-8384-f4122df6fb68", bytes: 54}
  - {lu_group: 0}
  port_groups:
  - id: 2
    state: "nonoptimized"
    preferred: true
    relative_ports: [3]
targets:
- name: "iqn.2026-12.local.penstock:ib.fe80000000000000cce711fffedda810"
  srp_guid: "cce711fffedda810"
  portals:
  - {listen: "0.0.0.0:5555", protocols: ["srp"], tag: 1, relative_port: 1}
  luns:
  - {lun: 0, disk: "database"}
  initiators:
  - {name: "ib.fe800000000000000002c90300d4e5f6"}
- name: "iqn.2026-12.com.example:open"
  portals:
  - {listen: "0.0.0.0:3261", protocols: ["iscsi"], tag: 1, relative_port: 2}
  luns:
  - {lun: 0, disk: "golden"}
  - {lun: 1, disk: "scratch"}
  - {lun: 2, disk: "tape"}
  initiators:
  - name: "*"
    luns:
    - {lun: 0, disk: "golden", read_only: true}
    - {lun: 1, disk: "scratch", read_only: true}
    - {lun: 2, disk: "tape", read_only: true}
- name: "iqn.2003-01.org.linux-iscsi.store.x8664:sn.5f3a9c1e7b20"
  portals:
  - {listen: "198.51.100.129:3260", protocols: ["iscsi"], tag: 2, relative_port: 3}
  - {listen: "198.51.100.1:3260", protocols: ["iscsi", "iser"], tag: 1, relative_port: 4}
  luns:
  - {lun: 0, disk: "database"}
  - {lun: 1, disk: "virtual-machines-01"}
  - {lun: 5, disk: "logs"}
  initiators:
  - name: "iqn.2026-12.com.example:backup"
    chap: {user: "backup", secret: "backups-own-secret"}
    mutual_chap: {user: "store", secret: "the-stores-secret"}
    luns:
    - {lun: 3, disk: "virtual-machines-01"}
  - {name: "iqn.2026-12.com.example:host1"}
discovery:
  chap: {user: "finder", secret: "a-discovery-secret"}
