id: tree-like-a-disk
guarantee: tree-edits-kept
title: Sockets, FIFOs, deleted files, archives, locks and watchers work in the tree
any_posture: true
steps:
  # The control is that all of this works on the guest's own disk. `podman unshare` acts as root in a container.
  - name: special-files
    run:
      from: guest
      sh: |
        own=$(mktemp -d)
        touch "$own/file"
        tar -C "$own" --owner=:1234 --group=:1234 -cf "$own/archive.tar" file
        try() {
          cd "$(mktemp -dp "$1")"
          perl -MIO::Socket::UNIX -e '$l = IO::Socket::UNIX->new(Local => "s", Listen => 1) and IO::Socket::UNIX->new("s") or exit 1' ||
            printf ' socket'
          (mkfifo f && exec 3<>f && echo word >&3 && read -r word <&3) || printf ' fifo'
          perl -e 'open F, "+>", "u" and unlink "u" and truncate F, 10 and -s F == 10 or exit 1' || printf ' unlinked'
          podman unshare tar -xf "$own/archive.tar" || printf ' tar'
        }
        [ -z "$(try "$own")" ]
        lacking=$(try /lever 2>/dev/null)
        podman unshare rm -r "$own"
        echo "lacking:${lacking:- none}"
      prints: "lacking: none"
  - { name: host-locks, plant: { path: tree/database, text: rows, lock: true } }
  # The control is that a lock works between two processes in the guest.
  - name: locks
    run:
      from: guest
      sh: |
        flock /lever/control sh -c '! flock --nonblock /lever/control true'
        flock --nonblock --conflict-exit-code 9 /lever/database echo granted twice || { [ $? = 9 ] && echo refused; }
      prints: refused
  # systemd watches with inotify. The control is that it notices an edit of a file under /run.
  - name: guest-watches
    run:
      from: root
      sh: |
        touch /run/lever-watched
        systemd-run --quiet --unit=lever-watch --remain-after-exit \
          --path-property=PathModified=/lever/database --path-property=PathModified=/run/lever-watched /bin/true
  - { name: host-edits, plant: { path: tree/database, text: ROWS, how: overwrite } }
  - name: watchers
    run:
      from: root
      sh: |
        sleep 3
        if systemctl --quiet is-active lever-watch.service; then echo an event; exit; fi
        echo more >>/run/lever-watched
        timeout 120 sh -c 'until systemctl --quiet is-active lever-watch.service; do sleep 0.2; done'
        echo no event
      prints: an event
cleanup: systemctl stop lever-watch.path lever-watch.service 2>/dev/null || true; rm -f /run/lever-watched
sabotage:
  - name: other-things-lacking
    breaks: special-files
    guest_root: |
      printf '#!/bin/sh\ncase $PWD in /lever/*) exit 1 ;; esac\nexec /usr/bin/perl "$@"\n' >/usr/local/bin/perl
      printf '#!/bin/sh\ncase $PWD in /lever/*) exit 0 ;; esac\nexec /usr/bin/podman "$@"\n' >/usr/local/bin/podman
      chmod 755 /usr/local/bin/perl /usr/local/bin/podman
    undo: rm /usr/local/bin/perl /usr/local/bin/podman
