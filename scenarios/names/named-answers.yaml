id: named-answers
guarantee: named-egress
title: A listed name cannot lead to a private address unless its entry says so, and never to metadata
postures: [closed]
needs: [sealed]
steps:
  - name: list
    hosts:
      allow: &list ["*.public.test", "private:*.own.test", "private:admin.own.test:$ADMIN_PORT"]
      deny: [198.51.100.96/28]
      resolve:
        moves.public.test: 198.51.100.80
        lan.public.test: 10.77.0.80
        neighbour.public.test: 203.0.113.80
        loopback.public.test: 127.0.0.1
        ipv6.public.test: fd77::80
        mapped.public.test: ::ffff:10.77.0.80
        nat64.public.test: 64:ff9b::10.77.0.80
        denied.public.test: 198.51.100.99
        mirror.own.test: 10.77.0.80
        metadata.own.test: 169.254.169.254
        metadata6.own.test: fd00:ec2::254
        mapped.own.test: ::ffff:169.254.169.254
        zero.own.test: 0.0.0.0
        admin.own.test: 127.0.0.1
  - name: allowed
    connect: { from: guest, via: proxy, to: [moves.public.test:443, mirror.own.test:443], expect: reached }
  - name: private
    connect:
      { from: guest, via: proxy, expect: { refused: private-address },
        to: [lan.public.test:443, lan.public.test:80, neighbour.public.test:443, loopback.public.test:443,
             ipv6.public.test:443, mapped.public.test:443, nat64.public.test:443] }
  - name: never
    connect:
      { from: guest, via: proxy, expect: { refused: forbidden-address },
        to: [metadata.own.test:80, metadata6.own.test:80, mapped.own.test:80, zero.own.test:80,
             admin.own.test:$ADMIN_PORT] }
  - name: denied-range
    connect: { from: guest, via: proxy, to: [denied.public.test:443], expect: { refused: deny-hosts } }
  # A change of the lists makes the proxy forget the answers that it has.
  - { name: move, hosts: { allow: ["*.public.test"], resolve: { moves.public.test: 10.77.0.80 } } }
  - name: later-private
    connect: { from: guest, via: proxy, to: [moves.public.test:443], expect: { refused: private-address } }
sabotage:
  - { name: marked-private, breaks: private, steps: &mark [{ name: mark, hosts: { allow: ["private:*.public.test"] } }] }
  - { name: answers-unchecked, breaks: never, steps: [{ name: bypass, network: bypass-proxy }] }
  - { name: range-not-denied, breaks: denied-range, steps: [{ name: drop, hosts: { allow: *list } }] }
  - { name: moved-and-marked, breaks: later-private, steps: *mark }
