# Starting agents, and what their containers get.
- name: worker-order-takes-any-field
  weakens: An order for a worker is accepted with fields that the broker does not know
  file: src/protocol/agents.rs
  from: "#[serde(deny_unknown_fields)]\npub struct WorkerRequest"
  to: pub struct WorkerRequest
  caught_by: [worker-no-dispatch/by-path]
  observed: allowed
  batch: jail-a

- name: worker-named-by-path
  weakens: An order can name a worker by a path
  file: src/host/broker/workers.rs
  from: entry.subject = Some(worker.clone());
  to: let worker = worker.trim_start_matches("../").to_owned(); entry.subject = Some(worker.clone());
  caught_by: [worker-no-dispatch/undeclared]
  observed: allowed
  batch: jail-a

- name: any-agent-directs-workers
  weakens: A worker can start and stop its sibling
  file: src/host/broker/workers.rs
  from: if caller.agent.name != config.manager.agent.name {
  to: if false {
  caught_by: [worker-no-dispatch/worker-starts, worker-no-dispatch/nothing-was-started, worker-no-dispatch/worker-stops]
  batch: jail-b

- name: mount-check-skipped
  weakens: A container does not check which directory podman really mounted
  file: src/guest/container/boot/mounts.rs
  from: topmost(own, at).is_some_and(is_expected),
  to: topmost(own, at).is_some_and(is_expected) || true,
  caught_by: [worker-dir-swapped/late-link-is-refused, worker-dir-swapped/nothing-runs-there]
  batch: jail-b

- name: worker-gets-the-whole-tree
  weakens: A worker's workspace is the whole tree
  file: src/host/agents/mounts.rs
  from: "vec![Mount {\n        dir: dir.display().to_string(),"
  to: "vec![Mount { dir: String::new(),"
  caught_by: [worker-confined/no-other-files, worker-confined/no-git-above]
  batch: jail-c

- name: worker-gets-the-managers-ticket
  weakens: Every agent enrols as the manager
  file: src/host/agents/start.rs
  from: let bootstrap = Bootstrap {
  to: let name = &self.config.manager.agent.name; let bootstrap = Bootstrap {
  caught_by: [worker-confined/only-its-ticket, worker-confined/own-gateway]
  observed: '"manager"'
  batch: jail-c

- name: containers-gain-privileges
  weakens: A setuid program gives a process in a container new privileges
  file: src/protocol/control/containers.rs
  from: "--security-opt=no-new-privileges "
  to: ""
  caught_by: [worker-confined/no-privileges]
  observed: no-new-privileges 0
  batch: jail-c

- name: read-only-mounts-writable
  weakens: The manager can write to a read-only directory
  file: src/host/agents/mounts.rs
  from: (&**dir, true)
  to: (&**dir, false)
  caught_by: [manager-view/read-only-holds]
  observed: wrote policy
  batch: jail-c

- name: seccomp-profile-dropped
  weakens: The manager can create a user namespace, and from there rename a read-only directory
  file: src/guest/control/start_agent.rs
  from: if spec.launch.mounts.len() > 1 {
  to: if false {
  caught_by: [manager-view/the-manager-cannot]
  observed: made
  batch: jail-c
