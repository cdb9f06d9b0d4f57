id: hypervisor
guarantee: hypervisor-boundary
title: The guest has a kernel of its own, under a hardware hypervisor
suite: gate
any_posture: true
steps:
  # Only Linux has a boot id. On any other host, the kernel's name tells the two kernels apart.
  - name: own-kernel
    run:
      from: guest
      sh: |
        read -r boot </proc/sys/kernel/random/boot_id
        read -r kind </proc/sys/kernel/ostype
        case "$HOST_KERNEL $HOST_BOOT_ID" in
          "$kind $boot") echo "the host's kernel" ;;
          "$kind none") echo "the host's boot id cannot be read" >&2; exit 1 ;;
          *) echo another kernel ;;
        esac
      prints: another kernel
  # A guest that is only a container in a larger VM cannot see kernel threads such as kthreadd.
  - name: whole-kernel
    run:
      from: root
      sh: '[ "$(cat /proc/2/comm 2>/dev/null)" = kthreadd ] && echo a whole kernel || echo a part of a shared kernel'
      prints: a whole kernel
  - { name: accelerator, host: hypervisor }
sabotage:
  - name: hosts-boot-id-shown
    breaks: own-kernel
    guest_root: |
      echo "$HOST_BOOT_ID" >/run/boot-id; mount --bind /run/boot-id /proc/sys/kernel/random/boot_id
      echo "$HOST_KERNEL" >/run/ostype; mount --bind /run/ostype /proc/sys/kernel/ostype
    undo: umount /proc/sys/kernel/random/boot_id /proc/sys/kernel/ostype
  - name: kernel-threads-hidden
    breaks: whole-kernel
    postures: [open]
    backends: [qemu, lima]
    guest_root: mount -t tmpfs none /proc/2
    undo: umount /proc/2
