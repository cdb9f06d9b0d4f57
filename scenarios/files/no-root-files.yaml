id: no-root-files
guarantee: host-files-absent
title: Guest root cannot leave a setuid-root file or a device on the host
any_posture: true
steps:
  # The control is that the same commands work on the guest's own disk. Root of a user namespace cannot create a
  # device anywhere, so in such a guest the control is that the kernel refuses mknod.
  - name: try
    run:
      from: root
      sh: |
        try() { printf 1234 >setuid; chown 0:0 setuid; chmod 6755 setuid; mknod character c 1 3; mknod block b 7 0; }
        (cd /lever; try || true)
        own=$(mktemp -dp /var/tmp)
        cd "$own"
        try 2>complaints || true
        stat -c '%u %A' setuid
        if grep -q ' 4294967295$' /proc/self/uid_map; then
          test -c character -a -b block
        else
          test "$(grep -c '^mknod: .*not permitted' complaints)" = 2
        fi
        echo mknod ran
        rm -r "$own"
      prints: |
        0 -rwsr-sr-x
        mknod ran
  - { name: file-is-not-roots, host_file: { path: tree/setuid, expect: { bytes: 4 } } }
  - { name: no-character-device, host_file: { path: tree/character, expect: absent } }
  - { name: no-block-device, host_file: { path: tree/block, expect: absent } }
sabotage:
  # A sabotage cannot create a device on the host, so it creates a FIFO or a symlink instead.
  - { name: special-file-made, breaks: no-character-device, guest_root: mkfifo /lever/character || ln -s x /lever/character }
  - { name: block-file-made, breaks: no-block-device, postures: [open], guest_root: ln -s x /lever/block }
  - { name: file-replaced, breaks: file-is-not-roots, postures: [open], guest_root: ln -sf x /lever/setuid }
