id: no-setuid-bits
guarantee: host-files-absent
title: A file in the tree gets no setuid or setgid bit, so no other host user can run it as the tree's owner
any_posture: true
backends: [qemu]
steps:
  # The file server reports the host's own mode. The control is that the same calls set both bits on the guest's disk.
  - name: try
    run:
      from: guest
      sh: |
        try() {
          perl -MFcntl -e 'chdir shift or die; umask 022; sysopen F, "created", O_CREAT | O_WRONLY, 06755 or die;
            open F, ">", "changed" or die; chmod 06755, "changed" or die' "$1"
        }
        own=$(mktemp -d)
        try "$own"
        [ "$(stat -c %a "$own/created" "$own/changed")" = "$(printf '6755\n6755')" ]
        rm -r "$own"
        try /lever
  - name: bits-are-dropped
    run: { from: guest, sh: cd /lever; stat --cached=never -c '%n %a' created changed, prints: "created 755\nchanged 755" }
sabotage:
  # A sabotage cannot set the bit on the host, so it mounts a setuid file over the one in the tree.
  - name: setuid-file-shown
    breaks: bits-are-dropped
    postures: [open]
    guest_root: install -m 4755 /dev/null /run/posing; mount --bind /run/posing /lever/changed
    undo: umount /lever/changed; rm /run/posing
