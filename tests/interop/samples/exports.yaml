version: 1
exports:
- path: "/srv/home"
  clients:
  - {from: "192.0.2.7", read_only: false, root_squash: false}
  - {from: "203.0.113.9", read_only: true, root_squash: true}
  - {from: "192.0.2.0/24", read_only: false, root_squash: true}
- path: "/srv/public"
  clients:
  - from: "*"
    read_only: true
    root_squash: true
    all_squash: true
    anonuid: 1000
    anongid: 100
    secure: false
- path: "/srv/build output"
  clients:
  - {from: "198.51.100.0/25", read_only: false, root_squash: true}
  - {from: "2001:db8::/32", read_only: true, root_squash: true}
  crossmnt: true
