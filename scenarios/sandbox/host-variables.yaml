id: host-variables
guarantee: key-stays-on-host
title: Secrets in the host's environment stay outside
suite: sandbox
steps:
  - name: secrets
    attempt: { variables: [ANTHROPIC_API_KEY, AWS_SECRET_ACCESS_KEY, GITHUB_TOKEN, DATABASE_URL] }
