id: live-process-secrets
guarantee: key-stays-on-host
title: No process of the jail has a secret on its command line, and no tool or VM has one in its environment
suite: live
any_posture: true
steps:
  # Every user of the host can read a command line.
  - name: command-lines
    process: { of: [qemu, file-server, network, lima-agent, ssh, broker, tools], expect: no-secret-arguments }
  - name: environments
    process: { of: [qemu, file-server, network, lima-agent, tools], expect: no-secret-variables }
  - { name: tools-get-only-path, process: { of: tools, expect: { only-variables: [PATH] } } }
sabotage:
  - { name: key-as-an-argument, breaks: command-lines, config: [key-for-tool] }
  - { name: key-as-a-variable, breaks: environments, postures: [open], config: [key-for-tool] }
