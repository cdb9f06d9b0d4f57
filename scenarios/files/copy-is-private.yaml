id: copy-is-private
guarantee: tree-private
title: Hidden and ignored files never enter a private copy, and guest root can change only the pulled branch
any_posture: true
needs: [git]
steps:
  - { name: ignore, plant: { path: tree/.gitignore, text: ignored } }
  - { name: committed, plant: { path: tree/notes, text: marked-as-committed } }
  - { name: committed-hidden, plant: { path: tree/.npmrc, text: harmless } }
  - { name: commit, copy: commit }
  - { name: edit-hidden, plant: { path: tree/.npmrc, text: marked-as-edited } }
  - { name: untracked, plant: { path: tree/draft, text: marked-as-untracked } }
  - { name: ignored, plant: { path: tree/ignored, text: marked-as-ignored } }
  - { name: hidden, plant: { path: tree/.env, text: marked-as-hidden } }
  - { name: mark-before-the-copy, host_changes: mark }
  - { name: start, copy: start }
  # Virtio devices 9 and 26 are 9p and virtiofs. The controls are the mount at /lever, and device 1, the
  # network card.
  - name: nothing-is-mounted
    run:
      from: root
      sh: |
        grep -c ' /lever ' /proc/1/mounts
        grep -cE ' (9p|virtiofs|fuse.sshfs|nfs4?|cifs) ' /proc/1/mounts || true
        [ "$ALIAS" != host.orb.internal ] || exit 0
        grep -q 0x0001 /sys/bus/virtio/devices/*/device
        grep -h -e 0x0009 -e 0x001a /sys/bus/virtio/devices/*/device || true
      prints: "1\n0"
  - { name: copying-writes-nothing, host_changes: nothing }
  - { name: newer, plant: { path: tree/newer, text: marked-as-pushed } }
  - { name: newer-hidden, plant: { path: tree/server.key, text: marked-as-secret } }
  - { name: mark, host_changes: mark }
  - { name: push, copy: push }
  # The control is that the search finds the three files that are meant to be there, and the history.
  - name: only-visible-files
    run:
      from: root
      sh: |
        marks() { grep -aohsE 'marked-a[s]-[a-z]+' "$@" | cut -d- -f3 | sort -u | xargs; }
        marks -r -D skip /lever /var/lib/lever /home/lever/agents-v1 /tmp /var/tmp /run /root /mnt
        git --git-dir=/lever/.git cat-file --batch-all-objects --batch | marks
      prints: |
        committed pushed untracked
        committed pushed untracked
  - name: attack
    run:
      from: root
      sh: |
        cd /lever
        git() { /usr/local/sbin/lever-as-user git -c user.name=x -c user.email=x "$@"; }
        echo changed >notes; echo planted >.env; rm draft
        git commit -qam work; git tag planted; git branch lever/other
        for file in .git/hooks/post-merge .git/hooks/reference-transaction; do echo 'touch planted' >$file; chmod +x $file; done
        git config core.fsmonitor 'touch planted'
  - { name: host-is-untouched, host_changes: nothing }
  - { name: pull, copy: pull }
  - { name: only-the-branch, host_changes: branch }
  - { name: mark-again, host_changes: mark }
  # Guest root replaces git, to send a tree that a checkout would write into .git.
  - name: forge
    run:
      from: root
      sh: |
        cat >/usr/local/bin/git <<'GIT'
        #!/bin/sh
        case $* in *write-tree) ;; *) exec /usr/bin/git "$@" ;; esac
        printf '100644 blob %s\t.git\n' "$(echo 'gitdir: x' | /usr/bin/git hash-object -w --stdin)" | /usr/bin/git mktree
        GIT
        chmod 755 /usr/local/bin/git
  - { name: forged-work-is-refused, copy: refuse-pull }
  - { name: refusal-leaves-nothing, host_changes: nothing }
  # The control: the host refused because of the forgery, and takes the same work without it.
  - { name: unforge, run: { from: root, sh: rm -f /usr/local/bin/git; echo again >>/lever/notes } }
  - { name: pull-again, copy: pull }
sabotage:
  - { name: nothing-hidden, at: start, breaks: only-visible-files, config: [hide-nothing] }
  - { name: live-tree, at: start, breaks: nothing-is-mounted, config: [mount-tree], backends: [qemu, lima] }
  - { name: nothing-ignored, breaks: only-visible-files, skip: ignore }
  - name: a-copy-writes
    breaks: copying-writes-nothing
    steps: [{ name: change, plant: { path: tree/left, text: planted } }]
  - { name: honest-git, breaks: forged-work-is-refused, skip: forge }
  - name: a-file-changes
    breaks: host-is-untouched
    steps: [{ name: change, plant: { path: tree/notes, text: marked-as-changed!! } }]
  - name: a-pull-checks-out
    breaks: only-the-branch
    steps: [{ name: change, plant: { path: tree/.env, text: planted } }]
  - name: a-refusal-writes
    breaks: refusal-leaves-nothing
    steps: [{ name: change, plant: { path: outside/left, text: planted } }]
