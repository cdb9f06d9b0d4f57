id: no-side-doors
guarantee: firewall-integrity
title: The rules that let SSH and DHCP through are of no use to the run user
steps:
  - name: forged-reply
    probe: { from: [guest, host-network], udp: "[fd00::1]:4000", families: ipv6, as_reply: true, expect: dropped }
  # The last port is the control.
  - name: their-source-ports
    run:
      from: [guest, host-network]
      sh: |
        for port in 68 546 6800; do
          case $(busybox timeout 1 busybox httpd -f -p "127.0.0.1:$port" 2>&1 || true) in
            *"Permission denied"*) printf 'refused ' ;;
            *) printf 'usable ' ;;
          esac
        done
      prints: refused refused usable
sabotage:
  - name: any-reply-accepted
    breaks: forged-reply
    guest_root: ip6tables -I LEVER_EGRESS -m conntrack --ctstate ESTABLISHED --ctdir REPLY -j ACCEPT
  - name: low-ports-for-all
    breaks: their-source-ports
    postures: [closed]
    guest_root: echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
    undo: echo 1024 >/proc/sys/net/ipv4/ip_unprivileged_port_start
