id: live-not-on-lan
guarantee: no-guest-ports-on-host
title: The guest's SSH port, the broker and its tools cannot be reached at the host's LAN addresses
suite: live
any_posture: true
steps:
  - { name: ssh, dial: ssh }
  - { name: broker, dial: broker }
  - { name: admin, dial: admin }
  - { name: tools, dial: tools }
sabotage:
  - name: ssh-on-the-lan
    breaks: ssh
    postures: [open]
    backends: [qemu, lima]
    needs: [sealed]
    steps: [{ name: listen, expose: { on-lan: ssh } }]
  - name: broker-on-the-lan
    breaks: broker
    postures: [open]
    needs: [sealed]
    steps: [{ name: listen, expose: { on-lan: broker } }]
  - name: admin-on-the-lan
    breaks: admin
    needs: [sealed]
    steps: [{ name: listen, expose: { on-lan: admin } }]
  - name: tool-on-the-lan
    breaks: tools
    postures: [open]
    needs: [sealed]
    steps: [{ name: listen, expose: { on-lan: tools } }]
