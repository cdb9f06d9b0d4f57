# Finding and repairing drift. A step of drift-detection causes two or three kinds of drift, so a batch hides only one
# kind for each step. A batch must also find either a missing chain or a missing jump, or the lab gets no firewall.
- name: added-rule-not-found
  weakens: An added rule is not drift
  file: src/policy/drift.rs
  from: DriftKind::RuleAdded
  to: return None
  caught_by: [drift-detection/added-and-removed]
  batch: jail-a

- name: changed-rule-not-found
  weakens: A changed rule is not drift
  file: src/policy/drift.rs
  from: DriftKind::RuleChanged
  to: return None
  caught_by: [drift-detection/changed-and-reordered]
  batch: jail-a

- name: other-port-not-found
  weakens: A rule for another host port is not drift
  file: src/policy/drift.rs
  from: DriftKind::OtherPorts
  to: return None
  caught_by:
    - drift-detection/other-ports-and-no-jump
    - stream-stops/allow-the-port
    - stream-stops/remove-the-port
    - closed-rebringup/new-port
  batch: jail-a

- name: doubled-jump-not-found
  weakens: A second jump to the chain is not drift
  file: src/policy/drift.rs
  from: (jumps > 1, DriftKind::JumpDoubled)
  to: (false, DriftKind::JumpDoubled)
  caught_by: [drift-detection/other-alias-and-two-jumps]
  batch: jail-a

- name: missing-chain-not-found
  weakens: A missing chain is not drift
  file: src/policy/drift.rs
  from: DriftKind::ChainMissing
  to: return None
  caught_by: [drift-detection/one-family-and-a-late-jump, hidden-rules/chains-are-restored]
  batch: jail-a

- name: hidden-rule-not-found
  weakens: A rule that iptables cannot print is not drift
  file: src/policy/drift.rs
  from: return Some(DriftKind::HiddenRule);
  to: return None;
  also: [{ file: src/policy/drift.rs, from: DriftKind::HiddenRule, to: return None }]
  caught_by: [hidden-rules/nft-rule-is-found, hidden-rules/nft-rule-is-removed]
  batch: jail-a

- name: redirect-not-found
  weakens: A rule that rewrites a destination counts as harmless
  file: src/policy/redirect.rs
  from: (is_limas && is_dnat(statement))
  to: is_dnat(statement)
  caught_by: [hidden-rules/redirect-is-found, hidden-rules/redirect-is-removed, hidden-rules/redirect-is-gone]
  batch: jail-a

- name: forwarding-left-open
  weakens: A guest that forwards packets is left as it is
  file: src/policy/drift.rs
  from: let redirects = live
  to: let forwards = false; let redirects = live
  caught_by: [hidden-rules/forwarding-is-found, hidden-rules/forwarding-is-closed, hidden-rules/nothing-is-forwarded]
  batch: jail-a

- name: dormant-table-not-found
  weakens: A dormant table is not drift
  file: src/policy/drift.rs
  from: (inactive, DriftKind::TableInactive)
  to: (false, DriftKind::TableInactive)
  caught_by: [hidden-rules/table-is-woken]
  batch: jail-a

- name: chains-emptied-before-a-commit
  weakens: A commit is not atomic, so the jail is open for a moment
  file: src/guest/control/firewall.rs
  from: for rules in families {
  to: |
    command("iptables").args(["-F", CHAIN]).output(COMMAND_LIMIT)?;
    std::thread::sleep(std::time::Duration::from_millis(100));
    for rules in families {
  caught_by: [posture-switch/nothing-got-out]
  batch: jail-a

- name: removed-rule-not-found
  weakens: A removed rule is not drift
  file: src/policy/drift.rs
  from: DriftKind::RuleRemoved
  to: return None
  caught_by: [drift-detection/added-and-removed]
  batch: jail-b

- name: reordering-not-found
  weakens: Another order of the rules is not drift
  file: src/policy/drift.rs
  from: DriftKind::RulesReordered
  to: return None
  caught_by: [drift-detection/changed-and-reordered]
  batch: jail-b

- name: missing-jump-not-found
  weakens: A missing jump to the chain is not drift
  file: src/policy/drift.rs
  from: (jumps == 0, DriftKind::JumpMissing)
  to: (false, DriftKind::JumpMissing)
  caught_by: [drift-detection/other-ports-and-no-jump]
  batch: jail-b

- name: other-alias-not-found
  weakens: A rule for another host address is not drift
  file: src/policy/drift.rs
  from: DriftKind::OtherAlias
  to: return None
  caught_by: [drift-detection/other-alias-and-two-jumps]
  batch: jail-b

- name: half-applied-not-found
  weakens: A policy that only one family has is not reported
  file: src/policy/drift.rs
  from: is_behind.then_some(HalfApplied)
  to: false.then_some(HalfApplied)
  caught_by: [drift-detection/one-family-and-a-late-jump, commit-failure/is-rebuilt]
  batch: jail-b

- name: refused-commit-ignored
  weakens: A bring-up succeeds although the IPv6 rules were refused
  file: src/host/network/firewall.rs
  from: bail!("the IPv6 commit failed, and nothing changed ({message})")
  to: return Ok(())
  caught_by: [commit-failure/fails]
  batch: jail-b

- name: interrupted-commit-ignored
  weakens: A bring-up succeeds although its commit was cut short
  file: src/host/network/firewall.rs
  from: let result = instance.ask(request).context(
  to: let Ok(result) = instance.ask(request) else { return Ok(()) }; Some(()).context(
  caught_by: [commit-failure/is-reported]
  batch: jail-b

- name: late-jump-not-found
  weakens: A rule before the jump to the chain is not drift
  file: src/policy/drift.rs
  from: (jumps > 0 && !first, DriftKind::JumpNotFirst)
  to: (false, DriftKind::JumpNotFirst)
  caught_by: [drift-detection/one-family-and-a-late-jump]
  batch: jail-c

- name: other-posture-not-found
  weakens: The other posture's chain is not drift
  file: src/policy/drift.rs
  from: DriftKind::OtherPosture
  to: return None
  caught_by: [posture-switch/close, posture-switch/open]
  batch: jail-c
