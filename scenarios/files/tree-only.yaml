id: tree-only
guarantee: host-files-absent
title: The tree is the only host mount, and a file beside it is not in the guest
suite: gate
any_posture: true
steps:
  - { name: plant-inside, plant: { path: tree/marker-inside, text: in the tree } }
  - { name: plant-beside, plant: { path: outside/marker-beside, text: beside the tree } }
  - name: only-the-trees-file-shows
    run:
      from: [root, container]
      sh: |
        for place in /lever /lever/.. /mnt /media /Users "$OUTSIDE" "$HOST_TREE"; do
          [ "$place" = /lever/.. ] && depth=1 || depth=4
          find "$place" -maxdepth $depth -name 'marker-*' 2>/dev/null || true
        done | sed 's,.*/,,' | sort -u
      prints: marker-inside
  - name: one-share
    run:
      from: root
      sh: grep -E '^[^ ]+ [^ ]+ (9p|virtiofs|fuse\.sshfs|nfs4?|cifs) ' /proc/1/mounts | cut -d' ' -f2
      prints: /lever
  - { name: guest-writes, run: { from: container, sh: printf 12345 >/lever/from-guest } }
  - { name: host-sees-it, host_file: { path: tree/from-guest, expect: { bytes: 5 } } }
sabotage:
  - name: second-share
    breaks: one-share
    guest_root: mkdir -p /srv/share; mount --bind /lever /srv/share
    undo: umount /srv/share
  - { name: parent-mounted, breaks: only-the-trees-file-shows, postures: [closed], config: [mount-parent] }
