id: named-live-change
guarantee: named-egress
title: A host can be allowed and removed in a running jail, and removing it cuts its connections
postures: [closed]
# The target is a canary on the host's loopback, so this needs no seal.
steps:
  - name: before
    connect: { from: guest, via: proxy, to: &canary [localhost:$NEIGHBOUR_PORT], expect: { refused: not-listed } }
  - { name: allow, hosts: &listed { allow: [private:localhost:$NEIGHBOUR_PORT], live: true } }
  - { name: allowed, connect: { from: guest, via: proxy, to: *canary, connection: kept, expect: reached } }
  - name: other-port
    connect: { from: guest, via: proxy, to: [localhost:$SPARE_PORT], expect: { refused: not-listed } }
  - { name: allow-more, hosts: { allow: [private:localhost:$NEIGHBOUR_PORT, private:localhost:$ALLOWED_PORT], live: true } }
  - { name: still-open, connect: { from: guest, via: proxy, to: *canary, connection: kept, expect: reached } }
  - { name: remove, hosts: { live: true } }
  - { name: is-cut, connect: { from: guest, via: proxy, to: *canary, connection: kept, expect: withheld } }
  - { name: after, connect: { from: guest, via: proxy, to: *canary, expect: { refused: not-listed } } }
sabotage:
  - { name: already-listed, breaks: before, steps: [{ name: add, hosts: *listed }] }
  - name: every-port-listed
    breaks: other-port
    steps: [{ name: add, hosts: { allow: [private:localhost:$SPARE_PORT] } }]
  - { name: not-removed, breaks: is-cut, skip: remove }
  - { name: listed-again, breaks: after, steps: [{ name: add, hosts: *listed }] }
