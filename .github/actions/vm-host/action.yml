name: Prepare a VM host
description: Lets a hosted Ubuntu runner use KVM and make the sealed lab, and installs what Lever needs
runs:
  using: composite
  steps:
    - name: Allow KVM and user namespaces
      shell: bash
      # A udev rule, because installing QEMU makes udev reset the device's mode. The sysctl, and not Lever's
      # AppArmor profile, because the tests make namespaces too.
      run: |
        if [ -e /dev/kvm ]; then
          echo 'KERNEL=="kvm", MODE="0666"' | sudo tee /etc/udev/rules.d/99-lever-kvm.rules
          sudo udevadm control --reload
          sudo udevadm trigger --settle --name-match=kvm
        fi
        sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
    - run: make setup
      shell: bash
