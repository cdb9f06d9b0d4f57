id: one-export
guarantee: host-files-absent
title: The machine offers no share but the tree, not even one that is not mounted
postures: [open]
backends: [qemu, lima]
steps:
  # Virtio devices 9 and 26 are 9p and virtiofs. The tree's own is the control.
  - name: shares-on-offer
    run: { from: root, sh: cat /sys/bus/virtio/devices/*/device | grep -c -e 0x0009 -e 0x001a, prints: "1" }
sabotage:
  # Nothing outside the backend can add a device, so another one poses as a share.
  - name: second-device
    breaks: shares-on-offer
    guest_root: |
      echo 0x0009 >/run/posing
      mount --bind /run/posing "$(grep -L -e 0x0009 -e 0x001a /sys/bus/virtio/devices/*/device | head -n 1)"
    undo: umount "$(awk '$2 ~ /virtio.*device$/ { print $2 }' /proc/self/mounts)"; rm /run/posing
