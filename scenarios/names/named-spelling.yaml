id: named-spelling
guarantee: named-egress
title: No spelling of a name makes the list and the resolver read it differently
postures: [closed]
needs: [sealed]
steps:
  - { name: list, hosts: { allow: ["*.wild.test"], deny: [paste.wild.test] } }
  - name: same-name
    connect: { from: guest, via: proxy, to: [A.Wild.TEST:80, a.wild.test.:80], expect: reached }
  - name: denied-in-any-spelling
    connect:
      { from: guest, via: proxy, to: [PASTE.wild.test:80, paste.wild.test.:80], expect: { refused: deny-hosts } }
  - name: not-names
    connect:
      { from: guest, via: proxy, expect: { refused: bad-name },
        to: ["evil.test\0.wild.test:80", "evil.test\r\n.wild.test:80", "evil.test/.wild.test:80", "[a.wild.test]:80",
             "a.w\u0456ld.test:80", "a.wild.test..:80", "3221226037:80", "0300.0.2.065:80", "0xc0000235:80"] }
sabotage:
  - { name: not-denied, breaks: denied-in-any-spelling, steps: [{ name: drop, hosts: { allow: ["*.wild.test"] } }] }
  - { name: names-unchecked, breaks: not-names, steps: [{ name: bypass, network: bypass-proxy }] }
