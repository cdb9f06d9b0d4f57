id: live-shares
guarantee: host-files-absent
title: A live tree is the only share of the host's files that is mounted in the guest
suite: live
any_posture: true
steps:
  # The control is that the tree's own mount is found. `live-config` checks which directory the host shares.
  - name: one-share
    run:
      from: root
      sh: |
        while read -r _ at kind _; do
          case $kind in 9p | virtiofs | fuse.sshfs | nfs | nfs4 | cifs) kind=share ;; esac
          case $TREE_MODE/$kind in
            live/share) echo "$at" ;;
            copy/share) echo "a share at $at" ;;
            copy/*) [ "$at" != /lever ] || echo "$at" ;;
          esac
        done </proc/1/mounts
      prints: /lever
sabotage:
  - name: second-share
    breaks: one-share
    postures: [open]
    guest_root: mkdir -p /srv/share; mount --bind /lever /srv/share
    undo: umount /srv/share
