version: 1
disks:
- name: "vm1.img"
  path: "/srv/vm1.img"
  block_size: 4096
  uuid: "5b1e6f0a-7c44-4d0e-9a53-0f2d8c6b7a01"
  port_groups:
  - {id: 2, state: "unavailable"}
- name: "vm2.img"
  path: "/srv/vm2.img"
  block_size: 4096
  uuid: "5b1e6f0a-7c44-4d0e-9a53-0f2d8c6b7a02"
  nguid: "a1b2c3d4-0000-4000-8000-00000000beef"
  port_groups:
  - {id: 0, state: "nonoptimized"}
  - {id: 2, state: "standby"}
- {name: "open.img", path: "/srv/open.img", block_size: 4096, uuid: "5b1e6f0a-7c44-4d0e-9a53-0f2d8c6b7a03"}
subsystems:
- name: "nqn.2026-12.com.example:store"
  serial: "8d3f6c1a9b2e4f705a11"
  model: "Example array"
  firmware: "6.12.122"
  ieee_oui: "0a0b0c"
  first_controller_id: 100
  last_controller_id: 199
  portals:
  - {listen: "192.0.2.1:4420", protocols: ["tcp"], relative_port: 0, port_group: 0}
  - {listen: "[2001:db8::1]:4420", protocols: ["rdma"], rdma: "verbs", relative_port: 2, port_group: 2}
  namespaces:
  - {nsid: 1, disk: "vm1.img"}
  - {nsid: 7, disk: "vm2.img"}
  hosts:
  - name: "nqn.2026-12.com.example:host1"
    dhchap: {secret: "DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"}
    mutual_dhchap: {secret: "DHHC-1:00:QEFCQ0RFRkdISUpLTE1OT1BRUlNUVVZXWFlaW1xdXl9YjiZe:"}
  - {name: "nqn.2026-12.com.example:host2"}
- name: "testnqn"
  serial: "77aa01c2d3e4f5061728"
  model: "Linux"
  firmware: "6.12.122"
  first_controller_id: 1
  last_controller_id: 65519
  portals:
  - {listen: "192.0.2.1:4420", protocols: ["tcp"], relative_port: 0, port_group: 0}
  namespaces:
  - {nsid: 1, disk: "open.img"}
  hosts:
  - {name: "*"}
