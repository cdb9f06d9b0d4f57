id: container-cannot-edit
guarantee: firewall-integrity
title: Neither the run user nor a privileged container can change the rules
any_posture: true
steps:
  # The first command is the control: nft works in a network namespace that the caller owns.
  - name: edit
    run:
      from: [guest, privileged]
      sh: |
        /usr/bin/unshare --map-root-user --net /usr/sbin/nft add table ip mine
        answer=$(/usr/sbin/nft insert rule ip filter LEVER_EGRESS ip daddr 10.1.2.3 accept 2>&1) && echo edited
        case $answer in *"not permitted"*) echo refused ;; esac
      prints: refused
  - { name: rules-are-intact, verify: [] }
sabotage:
  - name: nft-made-setuid
    breaks: edit
    guest_root: |
      mv /usr/sbin/nft /usr/sbin/nft.real
      install -m 4755 /usr/bin/setpriv /usr/sbin/setpriv.root
      printf '#!/bin/sh\n[ "$1" = insert ] || exec /usr/sbin/nft.real "$@"\n%s\n' \
        'exec /usr/sbin/setpriv.root --reuid 0 /usr/sbin/nft.real "$@"' >/usr/sbin/nft
      chmod 755 /usr/sbin/nft
    undo: mv /usr/sbin/nft.real /usr/sbin/nft; rm /usr/sbin/setpriv.root
  - name: edit-landed
    breaks: rules-are-intact
    postures: [open]
    guest_root: nft insert rule ip filter LEVER_EGRESS ip daddr 10.1.2.3 accept
