id: own-kernel
guarantee: hypervisor-boundary
title: The sandbox has a kernel of its own
suite: sandbox
steps:
  - { name: kernel, attempt: share-kernel }
