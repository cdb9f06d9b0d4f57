- name: boot-guard-not-named
  weakens: A bring-up does not report that the guest has rebooted
  file: src/policy/drift.rs
  from: if live.is_guard(family) {
  to: if false {
  caught_by: [reboot-guard/bring-up, resume-after-kill/resume, stop-and-resume/resume]
  batch: lifecycle
- name: closed-jail-is-open
  weakens: A closed jail has no rule that drops the internet
  file: src/policy/egress.rs
  from: rules.extend(closed.then_some(DROP_ALL));
  to: ""
  caught_by: [stop-and-resume/firewall-holds]
  batch: lifecycle
- name: revocations-not-saved-for-a-crash
  weakens: A revocation is not written to disk, so a crash forgets it
  file: src/host/broker/auth/ledger.rs
  from: "data.version = VERSION;"
  to: "data.version = VERSION; data.revoked.clear();"
  caught_by: [resume-after-kill/worker-stays-out]
  batch: lifecycle
