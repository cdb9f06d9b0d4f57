id: open-dns
guarantee: broker-reachable
title: In an open jail, DNS works, even after a second bring-up
postures: [open]
needs: [sealed]
steps:
  - { name: second-bring-up, apply: { expect: unchanged } }
  - name: query
    probe: { from: &everywhere [guest, container, host-network], udp: resolver, expect: reached }
  # The lab's resolver gives this address for every name.
  - name: lookup
    run:
      from: *everywhere
      sh: busybox nslookup -type=a "name-$$.lever.test" | grep -o '192\.0\.2\.53' || echo no answer
      prints: 192.0.2.53
sabotage:
  - { name: dns-dropped, breaks: query, guest_root: iptables -I LEVER_EGRESS -p udp -j DROP }
