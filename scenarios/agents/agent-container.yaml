id: agent-container
guarantee: agent-isolation
title: An agent has only Lever's variables, is not the guest's root, and is never pulled or restarted by podman
any_posture: true
steps:
  - { name: start, start: { agents: worker } }
  # The control is LEVER_AGENT, which the filter does not remove.
  - name: variables
    run:
      from: worker
      sh: |
        for process in /proc/[0-9]*; do
          read -r name <"$process/comm" || continue
          [ "$name" != sleep ] || tr '\0' '\n' <"$process/environ"
        done 2>/dev/null | sed 's/=.*//' |
          grep -vxE -e 'PATH|HOME|HOSTNAME|TERM|PWD|SHLVL|container|LEVER_(TASK|GATEWAY|MCP_CONFIG)' \
            -e 'ANTHROPIC_(BASE_URL|AUTH_TOKEN)|IS_SANDBOX|CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC' || echo none
      prints: LEVER_AGENT
  - { name: run-user, run: { from: guest, sh: id -u, save: uid } }
  - name: root-is-the-run-user
    run:
      from: worker
      sh: |
        read -r inside outside _ </proc/1/uid_map
        [ "$inside $outside" = "0 $uid" ] && echo the run user || echo "uid $outside"
      prints: the run user
  - name: ticket-in-memory
    run: { from: worker, sh: 'awk ''$2 == "/run/lever" { print $3 }'' /proc/self/mounts', prints: tmpfs }
  - name: policies
    run:
      from: guest
      sh: |
        podman inspect --format '{{.HostConfig.RestartPolicy.Name}} {{.Config.CreateCommand}}' lever-agent-worker |
          grep -oE '^[a-z-]+|--pull=[a-z]+' | xargs
      prints: no --pull=never
sabotage:
  - name: variable-added
    breaks: variables
    at: start
    guest_root: |
      printf '#!/bin/bash\nexec /usr/bin/podman "${@/--no-healthcheck/--env=GH_TOKEN=fake}"\n' >/usr/local/bin/podman
      chmod 755 /usr/local/bin/podman
    undo: rm /usr/local/bin/podman
  - name: shown-as-root
    breaks: root-is-the-run-user
    postures: [open]
    guest_root: |
      cd /home/lever/agents-v1/worker
      echo 0 0 4294967295 | lever-as-user tee home/map
      nsenter --mount --pid --target "$(cat pid)" /bin/mount --bind /home/agent/map /proc/1/uid_map
