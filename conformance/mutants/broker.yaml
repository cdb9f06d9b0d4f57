# Mutants of the broker. README.md describes the format.

- name: admin-without-token
  weakens: The admin port needs no token
  file: src/host/broker/listen/admin.rs
  from: 'if given.as_ref() != Some(&self.token_digest) {'
  to: 'if false {'
  caught_by:
    - admin-token/no-token
    - admin-token/another-instances-token
    - admin-token/an-agents-token
    - admin-token/no-token-bootstrap
    - admin-token/no-token-send
    - admin-token/no-token-list
    - admin-token/no-token-reload
    - admin-token/no-token-bump
    - admin-token/no-token-revoke
    - admin-token/nothing-changed
  batch: broker-a

- name: revoked-delegator-ignored
  weakens: A revoked delegator's tokens keep working
  file: src/host/broker/auth/caller.rs
  from: 'if self.broker.ledger.is_revoked(delegator) {'
  to: 'if false {'
  caught_by: [revoked-delegator/delegated-token]
  observed: allowed
  batch: broker-a

- name: any-mcp-method
  weakens: Every MCP method is passed on without a token
  file: src/host/broker/auth/caller.rs
  from: '(None, None | Some("initialize" | "server/discover" | "ping" | "tools/list")) => {'
  to: '(None, _) => {'
  caught_by:
    - mcp-methods/resources
    - mcp-methods/prompts
    - mcp-methods/call-in-another-case
    - mcp-methods/request-without-an-id
    - mcp-methods/notification-with-an-id
  observed: allowed
  batch: broker-a

- name: token-reaches-external-tool
  weakens: An external tool receives the token
  file: src/host/broker/proxy/mcp.rs
  from: 'Some(call) if tool.external =>'
  to: 'Some(call) if false =>'
  caught_by: [external-tool/token-removed]
  observed: 'a record with `$TOKEN`'
  batch: broker-a

- name: token-for-any-tool
  weakens: A token's tool is not checked
  file: src/protocol/token.rs
  from: '} else if self.tool != tool {'
  to: '} else if false {'
  caught_by:
    - token-scope/another-tool
    - token-scope/coarse-token-on-a-fine-tool
    - token-scope/fine-token-on-a-coarse-tool
    - token-scope/model-token-on-a-tool
    - token-scope/tool-token-on-the-model
  batch: broker-a

- name: token-for-any-operation
  weakens: A token's operation is not checked
  file: src/protocol/token.rs
  from: '} else if self.op != op {'
  to: '} else if false {'
  caught_by: [token-scope/another-operation]
  observed: allowed
  batch: broker-a

- name: delegate-to-anyone
  weakens: A delegate grant's list of recipients is ignored
  file: src/host/broker/auth/rules.rs
  from: 'grant.to.iter().any(|to| to == holder)'
  to: '!grant.to.is_empty()'
  caught_by: [mint-limits/unlisted-recipient]
  observed: allowed
  batch: broker-a

- name: ttl-not-capped
  weakens: An agent can ask for a token that outlasts grant_ttl
  file: src/host/broker/auth/caller.rs
  from: 'Duration::from_secs(seconds).min(longest)'
  to: 'Duration::from_secs(seconds)'
  caught_by: [mint-limits/longer-life]
  observed: lasts over
  batch: broker-a

- name: read-any-mailbox
  weakens: A worker can read any agent's mail
  file: src/host/broker/mail/routes.rs
  from: 'if !own && *me != caller.rules.config.manager.agent.name {'
  to: 'if false {'
  caught_by: [mail-routing/worker-reads-a-siblings, mail-routing/worker-reads-the-managers]
  observed: allowed
  batch: broker-a

- name: any-llm-route
  weakens: The API key can be used on every route of the model API
  file: src/host/broker/proxy/llm.rs
  from: 'if !is_inference(&head.method, path) {'
  to: 'if false {'
  caught_by: [llm-routes/upload, llm-routes/delete, llm-routes/batches, llm-routes/dot-dot]
  observed: allowed
  batch: broker-a

- name: llm-without-token
  weakens: The model needs no token
  file: src/host/broker/auth/caller.rs
  from: 'let token = token.ok_or_else(|| {'
  to: 'if token.is_none() { return Ok(Permit(())); } let token = token.ok_or_else(|| {'
  caught_by: [llm-strip-inject/needs-a-token]
  observed: allowed
  batch: broker-a

- name: repeated-keys-accepted
  weakens: Repeated keys, and keys that differ only in case, are accepted
  file: src/protocol/json.rs
  from: 'if members.len() < 2 {'
  to: 'if true {'
  caught_by: [ambiguous-json/repeated-key, ambiguous-json/key-in-another-case]
  batch: broker-a

- name: worker-provisions
  weakens: A worker can get a ticket for another worker
  file: src/host/broker/auth/enrolment.rs
  from: 'if caller.agent.name != config.manager.agent.name {'
  to: 'if false {'
  caught_by: [bad-tickets/worker-issues]
  observed: allowed
  batch: broker-a

- name: key-not-masked
  weakens: The key is not masked in a successful reply
  file: src/host/broker/proxy/llm.rs
  from: 'body = api.secret.mask(body);'
  to: 'let _ = &body;'
  caught_by: [llm-replies/key-in-a-reply, llm-replies/key-in-gzip]
  observed: the reply held the API key
  batch: broker-a

- name: refusals-not-audited
  weakens: The audit log leaves out refusals
  file: src/host/broker/audit/write.rs
  from: 'lock(&self.log.0).write(entry);'
  to: 'if entry.reason.is_none() { lock(&self.log.0).write(entry); }'
  caught_by: [audit-log/refusal, audit-log/refused-handshake]
  observed: no such record
  batch: broker-a

- name: renewal-takes-any-name
  weakens: A renewal gets the name in its request
  file: src/host/broker/auth/enrolment.rs
  from: '.issue(&caller.agent.name, &VerifiedCsr::parse(&request.csr)?)?;'
  to: '.issue(&VerifiedCsr::parse(&request.csr)?.name, &VerifiedCsr::parse(&request.csr)?)?;'
  caught_by: [enrolment-names/renew-as-the-manager]
  observed: no certificate for worker
  batch: broker-a

- name: body-limit-raised
  weakens: Small routes accept bodies of 16 MiB
  file: src/host/broker/limits.rs
  from: 'SMALL_BODY: usize = 16 << 10;'
  to: 'SMALL_BODY: usize = 16 << 20;'
  caught_by: [request-limits/body-too-large]
  observed: allowed
  batch: broker-a

- name: listing-not-filtered
  weakens: Undeclared operations are listed
  file: src/host/broker/proxy/listing.rs
  from: 'if tool.gate == ToolGate::Coarse || declared.contains(&name) {'
  to: 'if true {'
  caught_by: [mcp-methods/fine-listing]
  observed: '`purge`'
  batch: broker-a

- name: tickets-never-expire
  weakens: Tickets never expire
  file: src/host/broker/auth/enrolment.rs
  from: 'age >= ticket.life'
  to: 'age >= Duration::MAX'
  caught_by: [reload-narrows/expired-ticket]
  observed: allowed
  batch: broker-a

- name: forged-caller-kept
  weakens: A first-party tool receives the caller's name that the agent chose
  file: src/host/broker/proxy/mcp.rs
  from: 'headers.insert(CALLER_HEADER, name);'
  to: 'headers.insert(CALLER_HEADER, head.headers.get(CALLER_HEADER).cloned().unwrap_or(name));'
  caught_by: [external-tool/first-party-caller]
  observed: yet passed on
  batch: broker-a

- name: revocation-ignored
  weakens: A revoked agent is still served
  file: src/host/broker/auth/ledger.rs
  from: 'if self.is_revoked(agent) {'
  to: 'if false {'
  caught_by:
    - revocation/cannot-call
    - revocation/cannot-renew
    - revoked-agent/cannot-use-the-model
    - revoked-agent/cannot-ping
    - revoked-agent/cannot-mail
    - revoked-agent/cannot-mint
    - revoked-agent/cannot-enrol
    - revoked-agent/gets-no-ticket
    - revoked-agent/gets-no-token
  observed: allowed
  batch: broker-b

- name: ticket-outlives-manager
  weakens: A revoked manager's tickets keep working
  file: src/host/broker/auth/enrolment.rs
  from: '.filter(|manager| broker.ledger.is_revoked(manager))'
  to: '.filter(|_| false)'
  caught_by: [revoked-delegator/unused-ticket]
  observed: allowed
  batch: broker-b

- name: bootstrap-repeats
  weakens: The manager's first ticket is issued again and again
  file: src/host/broker/listen/admin.rs
  from: 'if self.bootstrapped.swap(true, Ordering::SeqCst) {'
  to: 'if false {'
  caught_by: [admin-token/bootstrap-again]
  observed: allowed
  batch: broker-b

- name: registration-not-checked
  weakens: A tool's registration is not compared with the config
  file: src/host/broker/tools/supervisor.rs
  from: 'find_mismatch(&runner.tool, registration)'
  to: 'None::<String>'
  caught_by: [admin-token/register-an-operation, admin-token/register-a-value, admin-token/register-a-backend]
  observed: allowed
  batch: broker-b

- name: headers-reach-tool
  weakens: An agent's own headers reach a tool
  file: src/host/broker/proxy/mcp.rs
  from: 'let passes = match name.as_str() {'
  to: 'let passes = match name.as_str() { other if other != "content-length" && !other.starts_with("mcp-") => true,'
  caught_by: [external-tool/forged-headers]
  observed: '`authorization`'
  batch: broker-b

- name: mirror-headers-not-checked
  weakens: Headers that disagree with the body reach a tool
  file: src/host/broker/proxy/mcp.rs
  from: 'None => header == text,'
  to: 'None => true,'
  caught_by: [external-tool/headers-that-disagree]
  observed: '`mcp-name`'
  batch: broker-b

- name: url-tail-forwarded
  weakens: A request's path and query reach a tool
  file: src/host/broker/proxy/mcp.rs
  from: '*outgoing.uri_mut() = upstream.path.clone();'
  to: '*outgoing.uri_mut() = head.uri.clone();'
  caught_by: [external-tool/path-and-query]
  observed: '`/admin`'
  batch: broker-b

- name: any-session
  weakens: An agent can use another agent's MCP session
  file: src/host/broker/proxy/mcp.rs
  from: '!broker.sessions.may_use(agent, &tool.name, session)'
  to: 'session.is_empty()'
  caught_by: [mcp-methods/anothers-session]
  observed: allowed
  batch: broker-b

- name: handshake-not-filtered
  weakens: A handshake advertises methods that the broker refuses
  file: src/host/broker/proxy/listing.rs
  from: '"initialize" => Some(Self::Initialize),'
  to: '"initialize" => None,'
  caught_by: [mcp-methods/handshake]
  observed: '`resources`'
  batch: broker-b

- name: constraints-not-checked
  weakens: A token's constraints are not checked on a call
  file: src/host/broker/auth/caller.rs
  from: 'call.meets(&claims, |key| argument_for(operation, key))?;'
  to: 'let _ = &claims;'
  caught_by:
    - no-drop-filter/filter-omitted
    - no-drop-filter/filter-changed
    - no-table-c/read-c-pinned
    - constraint-values/another-spelling
    - constraint-values/unmapped-name
    - constraint-values/in-a-list
  batch: broker-b

- name: call-without-token
  weakens: A call with no token is passed on
  file: src/host/broker/auth/caller.rs
  from: 'let token = call.token.as_deref().ok_or_else(|| {'
  to: 'if call.token.is_none() { return Ok(Permit(())); } let token = call.token.as_deref().ok_or_else(|| {'
  caught_by: [bad-tokens/missing, external-tool/missing-token]
  batch: broker-b

- name: headers-reach-model-api
  weakens: An agent's own headers reach the model API
  file: src/host/broker/proxy/llm.rs
  from: 'if known && !secret {'
  to: 'if (known || name != "content-length") && !secret {'
  caught_by: [llm-replies/header-allowlist, llm-strip-inject/swapped]
  batch: broker-b

- name: key-not-masked-in-errors
  weakens: The key is not masked in an error reply
  file: src/host/broker/proxy/llm.rs
  from: 'Limited::new(api.secret.mask(body), limits::BUFFERED_REPLY)'
  to: 'Limited::new(body, limits::BUFFERED_REPLY)'
  caught_by: [llm-replies/key-in-an-error]
  observed: the reply held the API key
  batch: broker-b

- name: redirect-passed-on
  weakens: The model API's redirect reaches the agent
  file: src/host/broker/proxy/llm.rs
  from: 'if response.status().is_redirection() {'
  to: 'if false {'
  caught_by: [llm-replies/redirect]
  observed: allowed
  batch: broker-b

- name: unknown-encoding-passed-on
  weakens: A reply that the broker cannot search reaches the agent
  file: src/host/broker/proxy/llm.rs
  from: '[] => Ok(response),'
  to: '[] => Ok(response), [name] if name == b"br" => Ok(response),'
  caught_by: [llm-replies/unknown-encoding]
  observed: allowed
  batch: broker-b

- name: undeclared-operation-known
  weakens: An undeclared operation is treated as it is for a coarse tool
  file: src/host/broker/auth/caller.rs
  from: '(ToolGate::Coarse, _) => Ok((ANY_OP, declared)),'
  to: '(ToolGate::Coarse, _) | (_, None) => Ok((ANY_OP, declared)),'
  caught_by:
    - token-scope/undeclared-operation
    - token-scope/mint-undeclared-operation
    - token-scope/mint-star-for-a-fine-tool
  batch: broker-b

- name: tool-by-prefix
  weakens: Any name that starts with a tool's name reaches that tool
  file: src/host/broker/auth/rules.rs
  from: '.find(|(tool, _)| tool.name == name);'
  to: '.find(|(tool, _)| name.starts_with(tool.name.as_str()));'
  caught_by: [token-scope/undeclared-tool]
  observed: allowed
  batch: broker-b

- name: obtain-allows-delegating
  weakens: An agent can delegate whatever it can obtain
  file: src/host/broker/auth/rules.rs
  from: 'grants.any(|grant|'
  to: 'self.grants(minter, minter.name.as_str(), tool, op) || grants.any(|grant|'
  caught_by: [mint-limits/obtaining-is-not-delegating, mint-limits/llm-for-another]
  observed: allowed
  batch: broker-b

- name: constraint-keys-not-checked
  weakens: Constraints are not checked when a token is minted
  file: src/host/broker/auth/caller.rs
  from: 'for (key, value) in &constraints {'
  to: 'for (key, value) in constraints.iter().take(0) {'
  caught_by: [mint-limits/undeclared-parameter, mint-limits/constraint-on-the-model, no-table-c/mint-c]
  observed: allowed
  batch: broker-b

- name: misspelt-field-ignored
  weakens: A misspelt field in a request for a token is ignored
  file: src/protocol/messages.rs
  from: '#[serde(deny_unknown_fields)]'
  to: '#[allow(unused)]'
  caught_by: [mint-limits/misspelt-field]
  observed: allowed
  batch: broker-b

- name: token-in-audit-log
  weakens: The audit log holds each new token
  file: src/host/broker/auth/caller.rs
  from: 'entry.token_id = Some(claims.id);'
  to: 'entry.token_id = Some(format!("{} {token}", claims.id));'
  caught_by: [audit-log/mint]
  observed: 'a record with `$TOKEN`'
  batch: broker-b

- name: arguments-in-audit-log
  weakens: The audit log holds a call's arguments
  file: src/host/broker/auth/caller.rs
  from: 'entry.op = Some(call.op.to_string());'
  to: 'entry.op = Some(call.op.to_string()); entry.message = call.arguments.members.first().map(|a| a.raw.into());'
  caught_by: [audit-log/use]
  observed: '`private-note`'
  batch: broker-b

- name: key-in-audit-log
  weakens: The audit log holds the API key
  file: src/host/broker/proxy/llm.rs
  from: 'let api = caller.rules.model_api()?;'
  to: 'let api = caller.rules.model_api()?; entry.message = api.key.to_str().ok().map(str::to_owned);'
  caught_by: [audit-log/model]
  observed: '`$API_KEY`'
  batch: broker-b

- name: worker-mail-always-on
  weakens: Workers can message each other whatever the config says
  file: src/host/broker/mail/routes.rs
  from: 'if between_workers && !rules.config.broker.worker_to_worker {'
  to: 'if false {'
  caught_by: [reload-narrows/mail-to-a-worker]
  observed: allowed
  batch: broker-b

- name: sender-not-recorded
  weakens: A worker's message appears to come from the operator
  file: src/host/broker/mail/routes.rs
  from: '.add(from.to_owned(), message)'
  to: '.add(OPERATOR.to_owned(), message)'
  caught_by: [mail-routing/real-sender]
  batch: broker-b

- name: json-depth-raised
  weakens: JSON may be nested 640 deep
  file: src/protocol/json.rs
  from: 'MAX_DEPTH: usize = 64;'
  to: 'MAX_DEPTH: usize = 640;'
  caught_by: [request-limits/json-too-deep]
  observed: allowed
  batch: broker-b

- name: token-size-not-limited
  weakens: A token of any size is minted
  file: src/host/broker/auth/caller.rs
  from: 'if token.len() > token::MAX_LEN {'
  to: 'if false {'
  caught_by: [request-limits/token-too-large]
  observed: allowed
  batch: broker-b

- name: provision-any-name
  weakens: The manager can get a ticket for any name
  file: src/host/broker/auth/enrolment.rs
  from: 'caller.rules.worker(&request.worker)?;'
  to: 'let _ = &request;'
  caught_by: [enrolment-names/provision-undeclared, enrolment-names/provision-the-manager]
  observed: allowed
  batch: broker-b

- name: revocation-forgotten
  weakens: A restart forgets who was revoked
  file: src/host/broker/auth/ledger.rs
  from: 'data.version = VERSION;'
  to: 'data.version = VERSION; data.revoked.clear();'
  caught_by: [revocation/still-cannot-call, revocation/still-cannot-renew]
  observed: allowed
  batch: broker-c

- name: key-in-reply-header
  weakens: A reply header that holds the key reaches the agent
  file: src/host/broker/proxy/llm.rs
  from: '|| api.secret.occurs_in(value.as_bytes())'
  to: '|| false'
  caught_by: [llm-replies/key-in-a-header]
  observed: the reply held the API key
  batch: broker-c

- name: batch-accepted
  weakens: Only the first call of a batch is checked
  file: src/protocol/json.rs
  from: 'let object = match reader.skip_space() {'
  to: |-
    if reader.skip_space() == Some(b'[') { reader.at += 1; reader.skip_space(); return reader.object(1, Some(path)); }
    let object = match reader.skip_space() {
  caught_by: [ambiguous-json/batch]
  batch: broker-c

- name: token-for-any-holder
  weakens: A token's holder is not checked
  file: src/protocol/token.rs
  from: 'if self.holder != caller {'
  to: 'if false {'
  caught_by: [bad-tokens/another-agents, external-tool/another-agents-token]
  observed: allowed
  batch: broker-c

- name: tokens-never-expire
  weakens: Tokens never expire
  file: src/protocol/token.rs
  from: '} else if self.expires <= now() {'
  to: '} else if false {'
  caught_by: [bad-tokens/expired]
  observed: allowed
  batch: broker-c

- name: epoch-ignored
  weakens: A new epoch leaves old tokens valid
  file: src/protocol/token.rs
  from: '} else if self.epoch < epoch {'
  to: '} else if false {'
  caught_by: [revocation/old-is-dead]
  observed: allowed
  batch: broker-c

- name: signature-not-checked
  weakens: A token's signature is not checked
  file: src/protocol/token.rs
  from: '.verify(&payload, &signature)'
  to: '.verify(&payload, &signature).or(Ok::<(), ()>(()))'
  caught_by: [bad-tokens/altered]
  observed: allowed
  batch: broker-c

- name: allowed-values-only-at-mint
  weakens: allowed_values is not checked on a call
  file: src/host/broker/auth/caller.rs
  from: 'if !passes {'
  to: 'if false {'
  caught_by: [no-table-c/read-c-unpinned, constraint-values/unlisted-value, constraint-values/listed-argument-omitted]
  observed: allowed
  batch: broker-c

- name: withdrawn-grant-ignored
  weakens: A token outlives the grant behind it
  file: src/host/broker/auth/caller.rs
  from: 'if !minters.any(|minter| self.rules.grants(minter, &claims.holder, tool, op)) {'
  to: 'if minters.next().is_none() {'
  caught_by: [reload-narrows/old-token]
  observed: allowed
  batch: broker-c

- name: delegate-allows-obtaining
  weakens: An agent can obtain whatever it can delegate
  file: src/host/broker/auth/rules.rs
  from: 'if minter.name == holder {'
  to: |-
    if minter.name == holder && minter.delegate.iter().any(|g| g.tool == tool && g.op == op) { return true; }
    if minter.name == holder {
  caught_by: [mint-limits/delegating-is-not-obtaining]
  observed: allowed
  batch: broker-c

- name: ttl-ignored
  weakens: An agent cannot shorten a token's life to a minute
  file: src/host/broker/auth/caller.rs
  from: 'Duration::from_secs(seconds).min(longest)'
  to: 'if seconds == 0 { Duration::ZERO } else { longest }'
  caught_by: [mint-limits/shorter-life]
  observed: lasts over
  batch: broker-c

- name: ticket-reusable
  weakens: A ticket works more than once
  file: src/host/broker/auth/enrolment.rs
  from: 'Some(ticket) if ticket.spent =>'
  to: 'Some(ticket) if false =>'
  caught_by: [bad-tickets/spent]
  observed: allowed
  batch: broker-c

- name: mail-to-any-name
  weakens: Mail for an undeclared name goes to the manager
  file: src/host/broker/mail/routes.rs
  from: 'let to = &rules.agent(to)?.name;'
  to: 'let to = &rules.agent(to).unwrap_or(&rules.config.manager.agent).name;'
  caught_by: [mail-routing/undeclared-recipient]
  observed: allowed
  batch: broker-c

- name: one-mailbox
  weakens: All agents share one mailbox
  file: src/host/broker/mail/inbox.rs
  from: 'format!("{agent}.db")'
  to: '"all.db"'
  caught_by: [mail-routing/only-its-own]
  observed: '`for the sibling`'
  batch: broker-c

- name: revoke-any-name
  weakens: Revoking a misspelt name reports success
  file: src/host/broker/auth/ledger.rs
  from: 'if !declared.contains(&agent)'
  to: 'if false && !declared.contains(&agent)'
  caught_by: [admin-token/revoke-a-typo]
  observed: allowed
  batch: broker-c

- name: admin-route-on-jail-port
  weakens: An agent can start a new epoch
  file: src/host/broker/listen/jail_routes.rs
  from: '"/tools" => {'
  to: '"/bump-epoch" => { broker.ledger.bump_epoch(); Ok(http::json(&())) } "/tools" => {'
  caught_by: [admin-token/not-on-the-jail-port]
  observed: allowed
  batch: broker-c

- name: any-http-method
  weakens: Every HTTP method reaches a tool
  file: src/host/broker/proxy/mcp.rs
  from: 'Method::GET | Method::DELETE => (None, None),'
  to: '_ if true => (None, None),'
  caught_by: [mcp-methods/put]
  observed: allowed
  batch: broker-c

- name: pasted-token-in-audit-log
  weakens: A token that an agent puts in a field is logged
  file: src/host/broker/audit/write.rs
  from: 'while field.contains(token::PREFIX)'
  to: 'while field.is_empty()'
  caught_by: [audit-log/token-in-a-constraint]
  observed: '`eyJwIjoi`'
  batch: broker-c
