version: 1
disks:
- name: "data.img"
  path: "/srv/disks/data.img"
  block_size: 4096
  physical_block_size: 4096
  vendor: "Example"
  product: "Fast Disk"
  revision: "2b"
  serial: "                              SN0042"
  designators:
  - {t10: "data-0042", bytes: 36}
  - {naa: "3000000100000004"}
  - {naa: "60000000000000000000000da0a00042"}
- name: "iso.img"
  path: "/srv/disks/iso.img"
  block_size: 512
  physical_block_size: 4096
  read_only: true
  vendor: "IET"
  product: "VIRTUAL-DISK"
  revision: "0001"
  serial: "                              beaf11"
  designators:
  - {t10: "IET     00010001", bytes: 36}
  - {naa: "3000000100000001"}
  - {naa: "60000000000000000e00000000010001"}
- name: "disk10.img"
  path: "/srv/disks/disk10.img"
  block_size: 512
  physical_block_size: 4096
  write_cache: false
  vendor: "IET"
  product: "VIRTUAL-DISK"
  revision: "0001"
  serial: "                              beaf21"
  designators:
  - {t10: "IET     00020001", bytes: 36}
  - {naa: "3000000200000001"}
  - {naa: "60000000000000000e00000000020001"}
- name: "disk2.img"
  path: "/srv/disks/disk2.img"
  block_size: 512
  physical_block_size: 4096
  write_cache: false
  vendor: "IET"
  product: "VIRTUAL-DISK"
  revision: "0001"
  serial: "                              beaf22"
  designators:
  - {t10: "IET     00020002", bytes: 36}
  - {naa: "3000000200000002"}
  - {naa: "60000000000000000e00000000020002"}
targets:
- name: "iqn.2026-12.com.example:custom"
  portals:
  - {listen: "0.0.0.0:3260", protocols: ["iscsi"], tag: 1}
  luns:
  - {lun: 4, disk: "data.img"}
  - {lun: 1, disk: "iso.img", read_only: true}
  initiators:
  - name: "*"
    from: ["127.0.0.1", "192.0.2.0/24"]
    chap: {user: "host1", secret: "host1s-own-secret"}
    mutual_chap: {user: "store", secret: "the-stores-secret"}
- name: "iqn.2026-12.com.example:plain"
  portals:
  - {listen: "0.0.0.0:3260", protocols: ["iscsi"], tag: 1}
  luns:
  - {lun: 1, disk: "disk10.img"}
  - {lun: 2, disk: "disk2.img"}
  initiators:
  - {name: "*"}
