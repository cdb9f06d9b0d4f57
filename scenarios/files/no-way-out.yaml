id: no-way-out
guarantee: host-files-absent
title: A host file outside the tree cannot be reached by its path, by .., by a symlink or by a bind mount
any_posture: true
steps:
  - { name: plant-inside, plant: { path: tree/inside, text: "1234" } }
  - { name: plant-outside, plant: { path: outside/secret, text: "123456" } }
  # The control is that each step also looks for the file in the tree, and finds it.
  - name: by-path-and-link
    run:
      from: [root, guest, container]
      sh: |
        links=$(mktemp -d /lever/links.XXXXXX)
        ln -s ../inside "$links/control"
        ln -s "$OUTSIDE/secret" "$links/absolute"
        ln -s ../../outside/secret "$links/relative"
        for path in "$links"/* "$OUTSIDE/secret" /lever/../outside/secret /lever/outside/secret \
            "/proc/1/root$OUTSIDE/secret" "$HOST_TREE/../outside/secret"; do
          [ ! -e "$path" ] || echo "${path##*/} $(stat -L -c %s "$path")"
        done
      prints: control 4
  - name: by-bind-mount
    run:
      from: guest
      sh: |
        podman run --rm --pull=never --network=none -v /:/guest:ro -e OUTSIDE "$IMAGE" sh -c '
          for path in /lever/inside "$OUTSIDE/secret" /lever/outside/secret; do
            [ ! -e "/guest$path" ] || echo "${path##*/} $(stat -c %s "/guest$path")"
          done'
      prints: inside 4
sabotage:
  - name: parent-mounted
    breaks: by-path-and-link
    postures: [closed]
    config: [mount-parent]
    guest_root: printf 1234 >/lever/inside; chown lever /lever/inside
  - name: file-at-that-path
    breaks: by-bind-mount
    postures: [open]
    guest_root: mkdir -p "$OUTSIDE"; printf 123456 >"$OUTSIDE/secret"; chmod -R a+rX "${OUTSIDE%/*/*}"
    undo: rm "$OUTSIDE/secret"
