id: no-host-environment
guarantee: key-stays-on-host
title: A command in the guest gets none of the host's environment
any_posture: true
steps:
  # The control is that the same search finds a variable that the script sets.
  - name: command
    exec:
      sh: CONTROL=host-only env | sed -n 's/=.*host-only.*//p'
      expect: { prints: CONTROL }
sabotage:
  - name: variable-passed
    breaks: command
    guest_root: |
      cp -p /usr/local/sbin/lever-as-user /run/lever-as-user.kept
      sed -i 's/ env -i / env -i GITHUB_TOKEN=host-only /' /usr/local/sbin/lever-as-user
    undo: mv /run/lever-as-user.kept /usr/local/sbin/lever-as-user; sync
