id: enrolment-names
guarantee: capabilities
title: A renewal keeps the caller's name, and tickets are only for declared workers and one broker process
any_posture: true
steps:
  - name: renew
    request: { <<: &renew { as: worker, route: POST /renew, body: '{"csr": $CSR}' }, certifies: worker }
  - { name: renew-as-the-manager, request: { <<: *renew, csr_name: manager, certifies: worker } }
  - name: renew-without-a-certificate
    request: { <<: *renew, as: nobody, expect: { refused: no-certificate }, twin: renew }
  - name: provision
    request: { <<: &provision { as: manager, route: POST /provision }, body: '{"worker": "worker"}', contains: ticket }
  - name: provision-undeclared
    request:
      <<: [*provision, &unknown { expect: { refused: unknown-agent }, twin: provision }]
      body: '{"worker": "extra"}'
  - { name: provision-the-manager, request: { <<: [*provision, *unknown], body: '{"worker": "manager"}' } }
  - { name: issue, ticket: { for: worker, save: first } }
  - { name: issue-another, ticket: { for: worker, save: second } }
  - { name: enrol, enrol: { as: worker, ticket: first } }
  - { name: restart, broker: restart }
  - name: ticket-of-the-last-broker
    enrol: { as: worker, ticket: second, expect: { refused: ticket-unknown }, twin: enrol }
sabotage:
  - { name: managers-certificate, breaks: renew-as-the-manager, postures: [open], use: { worker: manager } }
  - { name: certificate-shown, breaks: renew-without-a-certificate, postures: [open], use: { nobody: worker } }
  - { name: same-broker, breaks: ticket-of-the-last-broker, postures: [open], skip: restart }
