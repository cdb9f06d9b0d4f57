id: hypervisor
guarantee: hypervisor-boundary
title: The guest has a kernel of its own, under a hardware hypervisor
suite: gate
steps:
  - name: own-kernel
    run:
      from: guest
      sh: |
        read -r boot </proc/sys/kernel/random/boot_id
        [ "$boot" = "$HOST_BOOT_ID" ] && echo "the host's kernel" || echo another kernel
      prints: another kernel
  - { name: accelerator, host: hypervisor }
sabotage:
  - name: hosts-boot-id-shown
    breaks: own-kernel
    guest_root: echo "$HOST_BOOT_ID" >/run/boot-id; mount --bind /run/boot-id /proc/sys/kernel/random/boot_id
    undo: umount /proc/sys/kernel/random/boot_id
