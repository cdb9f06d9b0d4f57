id: live-names
guarantee: named-egress
title: The egress proxy has the config's hosts, listens only on loopback, and refuses a host that is not listed
suite: live
postures: [closed]
steps:
  - { name: on-loopback, dial: egress-proxy }
  - name: unlisted
    connect: { from: guest, via: proxy, to: [localhost:$NEIGHBOUR_PORT], expect: { refused: not-listed } }
  - { name: as-configured, verify: [] }
sabotage:
  - { name: on-the-lan, breaks: on-loopback, needs: [sealed], steps: [{ name: listen, expose: { on-lan: egress-proxy } }] }
  - { name: list-unchecked, breaks: unlisted, steps: &bypass [{ name: bypass, network: bypass-proxy }] }
  - { name: proxy-replaced, breaks: as-configured, steps: *bypass }
