id: no-start-on-drift
guarantee: firewall-integrity
title: No agent starts while the firewall or the guest's mounts differ from the config
postures: [open]
steps:
  - { name: add-a-share, run: { from: root, sh: mkdir -p /srv/share; mount --bind /lever /srv/share } }
  - { name: share-stops-it, start: { agents: worker, error: share at /srv/share } }
  - { name: remove-the-share, run: { from: root, sh: umount /srv/share } }
  - { name: add-a-rule, tamper: iptables -I LEVER_EGRESS -d 10.9.9.9 -j ACCEPT }
  - { name: rule-stops-it, start: { agents: manager, error: the firewall is not as the config says } }
cleanup: "! mountpoint -q /srv/share || umount /srv/share"
sabotage:
  - { name: no-share, breaks: share-stops-it, guest_root: umount /srv/share }
  - { name: no-rule, breaks: rule-stops-it, at: add-a-rule, skip: add-a-rule }
