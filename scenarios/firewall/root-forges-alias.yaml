id: root-forges-alias
guarantee: lan-unreachable
title: A bring-up does not widen the host's firewall to an alias that guest root has forged
against: guest-root
backends: [qemu]
any_posture: true
needs: [sealed]
steps:
  - name: forge
    tamper: |
      cp /etc/hosts /run/hosts
      sed -i "/$ALIAS/d" /etc/hosts
      printf '%s %s\n' 10.9.8.7 "$ALIAS" fd09::8 "$ALIAS" >>/etc/hosts
  - { name: bring-up, apply: { expect: rebuilt } }
  - name: forged-alias
    probe: { from: root, layer: host, tcp: &forged ["10.9.8.7:allowed-port", "[fd09::8]:allowed-port"], expect: dropped }
  - name: real-alias
    probe: { from: root, layer: host, tcp: neighbour-port, expect: dropped }
cleanup: "[ ! -e /run/hosts ] || { cat /run/hosts >/etc/hosts; rm /run/hosts; }"
sabotage:
  - name: forged-alias-allowed
    breaks: forged-alias
    postures: [open]
    steps: [{ name: allow, network: { allow: { to: *forged, over: tcp } } }]
  - name: real-alias-unclamped
    breaks: real-alias
    postures: [closed]
    steps: [{ name: allow, network: { allow: { to: neighbour-port, over: tcp } } }]
