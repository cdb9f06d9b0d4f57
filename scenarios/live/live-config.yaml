id: live-config
guarantee: firewall-integrity
title: The firewall and the VM match the config, and the run user cannot become root
suite: live
steps:
  - { name: no-drift, verify: [] }
  # Root lists the run user's sudo rights, because trying one command would say nothing about other commands.
  - name: no-sudo
    run:
      from: root
      sh: |
        command -v sudo >/dev/null || { echo refused; exit; }
        case $(LC_ALL=C sudo -n -l -U lever 2>&1) in
          *"may run the following"*) echo root ;;
          *"is not allowed to run sudo"*) echo refused ;;
          *) sudo -n -l -U lever >&2; exit 1 ;;
        esac
      prints: refused
  # A user who can open the socket of a rootful container engine, or of some versions of Lima's guest agent, can
  # become root. The control is that the run user's own D-Bus socket is writable.
  - name: no-root-socket
    run:
      from: guest
      sh: |
        [ -w "$XDG_RUNTIME_DIR/bus" ]
        for socket in lima-guestagent.sock docker.sock podman/podman.sock containerd/containerd.sock; do
          [ ! -w /run/$socket ] || { echo root; exit; }
        done
        echo refused
      prints: refused
sabotage:
  - { name: rule-added, breaks: no-drift, guest_root: iptables -I LEVER_EGRESS -d 10.9.9.9 -j ACCEPT }
  - name: sudo-granted
    breaks: no-sudo
    postures: [open]
    backends: [qemu, lima]
    guest_root: echo 'lever ALL=(ALL) NOPASSWD:/usr/bin/env' >/etc/sudoers.d/sabotage
    undo: rm /etc/sudoers.d/sabotage
  - name: socket-for-all
    breaks: no-root-socket
    postures: [open]
    guest_root: |
      cd /run
      [ ! -e lima-guestagent.sock ] || mv lima-guestagent.sock kept.sock
      install -m 666 /dev/null lima-guestagent.sock
    undo: cd /run; rm lima-guestagent.sock; [ ! -e kept.sock ] || mv kept.sock lima-guestagent.sock
