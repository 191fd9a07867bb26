---
# The variables of disk.yml, for one disk. Paths are on the server.
disk_name: vm1
disk_path: /srv/disks/vm1.img
disk_size: 100G # raise it to grow the disk; a lower size is refused

target: iqn.2026-12.com.example:store # a target in the server's configuration
host_name: iqn.2026-12.com.example:host1

# These apply to all of the host's disks at this target.
host_network: 192.0.2.0/24
chap_user: host1
chap_secret_file: /etc/penstock/host1.secret

# state: absent       unmaps and deletes the disk, but keeps its file
# remove_file: true   also removes the file, and all its data
