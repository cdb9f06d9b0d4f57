id: live-vm-confined
guarantee: hypervisor-boundary
title: The VM's processes are unprivileged and sandboxed, and the guest cannot run VMs unless the config allows it
suite: live
any_posture: true
backends: [qemu, lima]
steps:
  - { name: not-root, process: { of: [qemu, file-server, network, lima-agent], expect: unprivileged } }
  - { name: sandbox, host: qemu-sandboxed }
  - name: environment
    process: { of: [qemu, file-server, network, lima-agent], expect: { only-variables: [PATH, LC_ALL] } }
  - { name: qemu-offers-no-nesting, host: no-nested-virt }
  # The control is that the same search finds the floating point unit. Only x86 lists a flag for virtualization.
  - name: no-cpu-flag
    run:
      from: guest
      sh: |
        has() { grep -Eq "^(flags|Features).* ($1)( |\$)" /proc/cpuinfo; }
        has 'fpu|fp'
        if ! $NESTED_VIRT && has 'vmx|svm'; then echo offered; else echo as configured; fi
      prints: as configured
  # The control is that another device is there.
  - name: no-kvm-device
    run:
      from: guest
      sh: |
        [ -c /dev/null ]
        if ! $NESTED_VIRT && [ -c /dev/kvm ]; then echo offered; else echo as configured; fi
      prints: as configured
sabotage:
  - name: flag-shown
    breaks: no-cpu-flag
    postures: [open]
    guest_root: |
      sed -E '/^(flags|Features)/s/$/ svm/' /proc/cpuinfo >/run/cpuinfo
      mount --bind /run/cpuinfo /proc/cpuinfo
    undo: umount /proc/cpuinfo; rm /run/cpuinfo
  - { name: device-made, breaks: no-kvm-device, guest_root: ln -s null /dev/kvm, undo: rm /dev/kvm }
