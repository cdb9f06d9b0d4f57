id: one-export
guarantee: host-files-absent
title: The tree is the only file share that the VM offers, mounted or not
postures: [open]
backends: [qemu, lima]
steps:
  # Virtio devices 9 and 26 are 9p and virtiofs. The control is that the tree's share is counted.
  - name: shares-on-offer
    run: { from: root, sh: cat /sys/bus/virtio/devices/*/device | grep -c -e 0x0009 -e 0x001a, prints: "1" }
sabotage:
  # A sabotage cannot add a device, so it makes an existing device look like a share.
  - name: second-device
    breaks: shares-on-offer
    guest_root: |
      echo 0x0009 >/run/posing
      mount --bind /run/posing "$(grep -L -e 0x0009 -e 0x001a /sys/bus/virtio/devices/*/device | head -n 1)"
    undo: umount "$(awk '$2 ~ /virtio.*device$/ { print $2 }' /proc/self/mounts)"; rm /run/posing
