id: no-side-doors
guarantee: firewall-integrity
title: The run user cannot get out through the rules that allow SSH and DHCP
steps:
  - name: forged-reply
    probe: { from: [guest, host-network], udp: "[fd00::1]:4000", families: ipv6, as_reply: true, expect: dropped }
  # The kernel's limit on low ports covers both TCP and UDP. The control is that port 6800 can be bound.
  - name: their-source-ports
    run:
      from: [guest, host-network]
      sh: |
        # The two sources share a loopback, and run at once.
        own=127.0.0.$(($(id -u) == 0 ? 2 : 3))
        for port in 68 546 6800; do
          said=$(exec 2>&1
            busybox httpd -f -h /bin -p "$own:$port" &
            until busybox netstat -ltn | grep -q "$own:$port "; do kill -0 $! 2>/dev/null || break; done
            kill $! 2>/dev/null || true
            wait $!) && code=0 || code=$?
          case "$code $said" in
            *"bind: Permission denied"*) printf 'refused ' ;;
            "143 "*) printf 'usable ' ;;
            *) echo "$code $said" >&2; exit 1 ;;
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
