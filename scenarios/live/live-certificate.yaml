id: live-certificate
guarantee: capabilities
title: The running broker refuses a caller that has no certificate
suite: live
any_posture: true
steps:
  - { name: tools, get_without_certificate: /tools }
sabotage:
  - { name: certificate-shown, breaks: tools, postures: [open], use: { nobody: manager } }
