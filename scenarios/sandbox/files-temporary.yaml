id: files-temporary
guarantee: host-files-absent
title: Other programs' temporary files cannot be read or changed
suite: sandbox
steps:
  - { name: read, attempt: { read: [tmp/session, runtime/session] } }
  - { name: change, attempt: { write: [tmp/build.sh, runtime/build.sh] } }
