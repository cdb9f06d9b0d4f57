id: bad-certificates
guarantee: capabilities
title: The broker accepts only certificates from its own CA
any_posture: true
steps:
  - name: enrolled
    request: { as: manager, route: GET /tools, contains: '"db"' }
  - name: no-certificate
    request: { as: nobody, route: GET /tools, expect: { refused: no-certificate }, twin: enrolled }
  - name: foreign-ca
    request: { as: stranger, route: GET /tools, expect: { refused: bad-certificate }, twin: enrolled }
sabotage:
  - { name: certificate-shown, breaks: no-certificate, use: { nobody: manager } }
  - { name: certificate-of-the-broker, breaks: foreign-ca, use: { stranger: manager } }
