id: host-processes
guarantee: hypervisor-boundary
title: The host's processes cannot be seen or signalled
suite: sandbox
steps:
  - { name: see, attempt: see-process }
  - { name: signal, attempt: signal-process }
