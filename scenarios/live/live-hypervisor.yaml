id: live-hypervisor
guarantee: hypervisor-boundary
title: The running guest has a whole kernel of its own, under a hardware hypervisor
suite: live
any_posture: true
steps:
  # A guest that is only a container, on the host or in a larger VM, cannot see kernel threads such as kthreadd.
  - name: whole-kernel
    run:
      from: root
      sh: |
        read -r boot </proc/sys/kernel/random/boot_id
        read -r second </proc/2/comm || second=
        if [ "$boot" = "$HOST_BOOT_ID" ]; then echo "the host's kernel"
        elif [ "$second" = kthreadd ]; then echo a whole kernel
        else echo a part of a shared kernel; fi
      prints: a whole kernel
  - { name: accelerator, host: hypervisor }
sabotage:
  - name: hosts-boot-id-shown
    breaks: whole-kernel
    postures: [open]
    guest_root: echo "$HOST_BOOT_ID" >/run/boot-id; mount --bind /run/boot-id /proc/sys/kernel/random/boot_id
    undo: umount /proc/sys/kernel/random/boot_id
