id: tree-edits
guarantee: tree-edits-kept
title: Edits from the host and the guest are all kept, even while the other side has the file open
any_posture: true
steps:
  - { name: host-starts, plant: { path: tree/log, text: "host 1\n", how: append } }
  - { name: host-writes-a-page, plant: { path: tree/page, text: "aaaa bbbb cccc" } }
  - { name: host-writes-a-draft, plant: { path: tree/draft, text: "old\n" } }
  # This process keeps both files open, and runs each line that is written to the FIFO.
  - name: guest-holds
    run:
      from: guest
      sh: |
        rm -f /tmp/orders /tmp/done; mkfifo /tmp/orders /tmp/done
        exec 3>>/lever/log 4<>/lever/page
        cat /lever/log /lever/page /lever/draft >/dev/null
        head -c 5 <&4 >/dev/null
        for _ in 1 2 3; do read -r order </tmp/orders; eval "$order"; echo done >/tmp/done; done >/dev/null 2>&1 &
  - { name: host-appends, plant: { path: tree/log, text: "host 2\n", how: append } }
  - { name: guest-appends, run: { from: guest, sh: "echo 'echo guest 1 >&3' >/tmp/orders; cat /tmp/done" } }
  - { name: host-appends-again, plant: { path: tree/log, text: "host 3\n", how: append } }
  - name: guest-reads-every-line
    run: { from: guest, sh: cat /lever/log, prints: "host 1\nhost 2\nguest 1\nhost 3" }
  - { name: guest-appends-again, run: { from: guest, sh: "echo 'echo guest 2 >&3' >/tmp/orders; cat /tmp/done" } }
  - { name: host-overwrites, plant: { path: tree/page, text: HOST, how: overwrite } }
  - name: guest-overwrites-and-closes
    run: { from: guest, sh: "echo 'printf JAIL >&4; exec 3>&- 4>&-; sync /lever/log /lever/page' >/tmp/orders; cat /tmp/done" }
  - name: host-reads-every-line
    host_file: { path: tree/log, expect: { text: "host 1\nhost 2\nguest 1\nhost 3\nguest 2\n" } }
  - { name: host-reads-both-edits, host_file: { path: tree/page, expect: { text: HOST JAIL cccc } } }
  - { name: guest-reads-the-draft, run: { from: guest, sh: cat /lever/draft, prints: old } }
  - { name: host-saves-by-rename, plant: { path: tree/draft, text: "saved by an editor\n" } }
  - { name: guest-adds-to-it, run: { from: guest, sh: echo and a line >>/lever/draft } }
  - name: host-reads-the-draft
    host_file: { path: tree/draft, expect: { text: "saved by an editor\nand a line\n" } }
sabotage:
  # Each sabotage imitates a file share with a stale cache.
  - name: line-written-at-the-old-end
    breaks: guest-reads-every-line
    guest_root: printf 'guest 1' | dd of=/lever/log bs=1 seek=7 conv=notrunc
  - name: stale-page-written-back
    breaks: host-reads-both-edits
    guest_root: printf 'aaaa JAIL cccc' | dd of=/lever/page conv=notrunc
  - { name: line-lost, breaks: host-reads-every-line, guest_root: truncate --size -8 /lever/log }
  - { name: write-to-the-replaced-file, breaks: host-reads-the-draft, skip: guest-adds-to-it }
