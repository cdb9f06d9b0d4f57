name: Prepare a VM host
description: Lets a hosted Ubuntu runner use KVM and make the sealed lab, and installs what Lever needs
runs:
  using: composite
  steps:
    - name: Allow KVM and user namespaces
      shell: bash
      # Use a udev rule instead of chmod, because installing QEMU makes udev reset the mode of /dev/kvm.
      # Use the sysctl instead of Lever's AppArmor profile, because the test programs create namespaces too.
      run: |
        if [ -e /dev/kvm ]; then
          echo 'KERNEL=="kvm", MODE="0666"' | sudo tee /etc/udev/rules.d/99-lever-kvm.rules
          sudo udevadm control --reload
          sudo udevadm trigger --settle --name-match=kvm
        fi
        sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
    - run: make setup
      shell: bash
