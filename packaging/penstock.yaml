# See penstock.yaml(5). Check this file with 'penstock check', and apply it with
# 'systemctl reload penstock'. As it stands it serves one RAM disk, to this machine alone.
version: 1

disks:
  - {name: scratch, ram: 64M}
# - {name: vm1, path: /srv/vm1.img, size: 100G, create: true}
# - {name: data, path: /dev/disk/by-id/nvme-example}

targets:
  - name: iqn.2026-12.local.penstock:example
    portals:
      - {listen: "127.0.0.1:3260", protocols: [iscsi, iser], tag: 1}
    # - {listen: "192.0.2.1:3260", protocols: [iscsi, iser], tag: 1}
    # - {listen: "192.0.2.1:5555", protocols: [srp]}
    luns:
      - {lun: 0, disk: scratch}
    initiators:
      - {name: "*", from: [127.0.0.1]}
    # - name: iqn.2026-12.com.example:host1
    #   from: [192.0.2.0/24]
    #   chap: {user: host1, secret_file: host1.secret}

# subsystems:
#   - name: nqn.2026-12.com.example:store
#     portals: [{listen: "192.0.2.1:4420", protocols: [rdma, tcp]}]
#     namespaces: [{nsid: 1, disk: vm1}]
#     hosts:
#       - name: nqn.2026-12.com.example:host1
#         from: [192.0.2.0/24]
#         dhchap: {secret_file: host1.dhchap}

# exports:
#   - path: /srv/share
#     listen: [192.0.2.1]
#     clients: [{from: 192.0.2.0/24}]
