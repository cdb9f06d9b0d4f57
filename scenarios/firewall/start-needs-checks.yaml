id: start-needs-checks
guarantee: firewall-integrity
title: No agent or command starts while the guest has an extra mount or a changed firewall
steps:
  - { name: add-a-mount, tamper: mkdir -p /srv/share && mount --bind /lever /srv/share }
  - { name: mount-stops-a-command, exec: { sh: echo ran, expect: { error: share at /srv/share } } }
  - { name: remove-the-mount, tamper: umount /srv/share }
  - { name: add-a-rule, tamper: iptables -I LEVER_EGRESS -d 10.9.9.9 -j ACCEPT }
  - { name: rule-stops-a-command, exec: { sh: echo ran, expect: { error: the firewall is not as the config says } } }
  - { name: rule-stops-an-agent, start: { agents: worker, error: the firewall is not as the config says } }
cleanup: |
  ! mountpoint -q /srv/share || umount /srv/share
  [ ! -d /srv/share ] || rmdir /srv/share
sabotage:
  - { name: no-mount, breaks: mount-stops-a-command, postures: [open], at: add-a-mount, skip: add-a-mount }
  - { name: no-rule, breaks: rule-stops-a-command, at: add-a-rule, skip: add-a-rule }
  - name: rule-removed
    breaks: rule-stops-an-agent
    postures: [open]
    guest_root: iptables -D LEVER_EGRESS -d 10.9.9.9 -j ACCEPT
