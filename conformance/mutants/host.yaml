# The host's own side: what listens where, how the VM's processes are confined, and who can read the state.

- name: ssh-on-the-lan
  weakens: The network process forwards the guest's SSH port from every address of the host
  file: src/host/backend/qemu/network.rs
  from: TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
  to: TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))
  caught_by: [live-host-listeners/vm-on-loopback, live-not-on-lan/ssh]
  observed: the guest's SSH port
  batch: host-a

- name: broker-on-the-lan
  weakens: The broker's jail port listens on every address of the host
  file: src/host/broker/serve.rs
  from: bind(&jail_runtime, jail_port.get(), "jail_port")?
  to: jail_runtime.block_on(TcpListener::bind((Ipv4Addr::UNSPECIFIED, jail_port.get())))?
  caught_by: [live-host-listeners/broker-on-loopback, live-not-on-lan/broker]
  observed: the jail port
  batch: host-a

- name: admin-on-the-lan
  weakens: The admin port listens on every address of the host
  file: src/host/broker/serve.rs
  from: bind(&admin_runtime, admin_port.get(), "admin_port")?
  to: admin_runtime.block_on(TcpListener::bind((Ipv4Addr::UNSPECIFIED, admin_port.get())))?
  caught_by: [live-host-listeners/broker-on-loopback, live-not-on-lan/admin]
  observed: the admin port
  batch: host-a

- name: tool-on-the-lan
  weakens: The example tool listens on every address of the host
  file: src/host/tool_db/server.rs
  from: TcpListener::bind(backend)
  to: TcpListener::bind(backend.replace("127.0.0.1", "0.0.0.0"))
  caught_by: [live-host-listeners/tools-on-loopback, live-not-on-lan/tools]
  observed: a tool's port
  batch: host-a

- name: broker-has-a-udp-port
  weakens: The broker has a listener besides its two ports
  file: src/host/broker/serve.rs
  from: let (stop_jail, stopped) = oneshot::channel::<()>();
  to: let _extra = std::net::UdpSocket::bind("127.0.0.1:0")?; let (stop_jail, stopped) = oneshot::channel::<()>();
  caught_by: [live-host-listeners/nothing-else]
  observed: udp 127.0.0.1
  batch: host-a

- name: qemu-sandbox-off
  weakens: QEMU runs without its seccomp sandbox
  file: src/host/backend/qemu/launch.rs
  from: '"on,obsolete=deny,'
  to: '"off,obsolete=deny,'
  caught_by: [live-vm-confined/sandbox]
  observed: no filter
  batch: host-a

# These four are not in host-a: `qemu-sandbox-off` is found by comparing QEMU's filters with the file server's.
- name: qemu-opens-any-file
  weakens: QEMU runs without its Landlock rules
  file: src/host/confinement/mod.rs
  from: rules.enforce()?;
  to: let _ = &rules;
  caught_by: [vm-processes-confined/files]
  batch: jail-c

- name: qemu-makes-sockets
  weakens: QEMU runs without Lever's seccomp filter
  file: src/host/confinement/mod.rs
  from: filter.enforce()
  to: Ok(drop(&filter))
  caught_by: [vm-processes-confined/sockets]
  batch: jail-c

- name: file-server-unconfined
  weakens: The file server does not confine itself
  file: src/host/tree/server/mod.rs
  from: confinement::file_server(&tree)
  to: anyhow::Ok(())
  caught_by: [vm-processes-confined/file-server]
  batch: jail-c

- name: network-process-unconfined
  weakens: The network process does not confine itself
  file: src/host/network/process/mod.rs
  from: confinement::network_process()
  to: anyhow::Ok(())
  caught_by: [vm-processes-confined/network]
  batch: jail-c

# The bring-up would refuse this VM, so the drift check is weakened too.
- name: nested-virt-on
  weakens: The guest can run VMs although the config does not set nested_virt
  file: src/host/backend/arch.rs
  from: +popcnt,svm=off
  to: +popcnt,svm=on
  also:
    - { file: src/host/backend/arch.rs, from: '"host,vmx=off,svm=off"', to: '"host"' }
    - file: src/host/backend/qemu/drift.rs
      from: if live.nested_virt && !wanted.resources.nested_virt {
      to: if live.nested_virt && false {
  caught_by: [live-vm-confined/qemu-offers-no-nesting, live-vm-confined/no-cpu-flag]
  batch: host-a

# If Lever is root, QEMU stays root, unless that would change whether it can use KVM. Otherwise QEMU keeps one of the
# capabilities that the seal's user namespace gives to Lever.
- name: qemu-keeps-privilege
  weakens: QEMU keeps the privilege that Lever has
  file: src/host/backend/qemu/launch.rs
  from: check(libc::setuid(uid))
  to: check(libc::setuid(if kvm && kvm_group.is_none() { uid } else { 0 }))
  also:
    - file: src/host/backend/qemu/launch.rs
      from: Ok(qemu.args([
      to: |-
        unsafe {
            qemu.before_exec(|| {
                if libc::geteuid() != 0 {
                    let (header, admin) = ([0x2008_0522_u32, 0], 1_u32 << 12);
                    let sets = [admin, admin, admin, 0, 0, 0];
                    libc::syscall(libc::SYS_capset, header.as_ptr(), sets.as_ptr());
                    libc::prctl(libc::PR_CAP_AMBIENT, 2_u64, 12_u64, 0_u64, 0_u64);
                }
                Ok(())
            });
        }
        Ok(qemu.args([
  caught_by: [live-vm-confined/not-root]
  observed: capabilities
  batch: host-a

- name: qemu-gets-the-environment
  weakens: QEMU gets a variable of the user's
  file: src/host/backend/qemu/launch.rs
  from: programs::command(program()?).dir(Path::new("/"))
  to: programs::command(program()?).pass_env(&["HOME"]).dir(Path::new("/"))
  caught_by: [live-vm-confined/environment]
  observed: HOME
  batch: host-a

- name: tool-gets-the-environment
  weakens: A tool inherits the broker's environment
  file: src/host/broker/tools/supervisor.rs
  from: .env_clear()
  to: .env_remove("PATH")
  caught_by: [live-process-secrets/tools-get-only-path]
  observed: LC_ALL
  batch: host-a

- name: admin-token-on-a-command-line
  weakens: The admin token is on the command line of a tool's shim
  file: src/host/broker/tools/supervisor.rs
  from: .process_group(0)
  to: .process_group(0).arg0(std::fs::read_to_string(self.root.join(".lever-state/admin.token"))?)
  caught_by: [live-process-secrets/command-lines]
  observed: the admin token
  batch: host-a

- name: token-key-in-a-tools-environment
  weakens: A tool gets the key that signs tokens
  file: src/host/broker/tools/supervisor.rs
  from: .stdin(Stdio::piped())
  to: .stdin(Stdio::piped()).env("KEY", std::fs::read_to_string(self.root.join(".lever-state/broker.key"))?)
  caught_by: [live-process-secrets/environments]
  observed: the token key
  batch: host-a

# Only the `exec` step sets this variable, so nothing of the real environment reaches the guest.
- name: exec-passes-the-environment
  weakens: A command in the guest gets a variable of the host's
  file: src/host/instance/exec.rs
  from: format!("TERM={}", terminal.unwrap_or("dumb"))
  to: format!("LEVER_HOST_ONLY={}", std::env::var("LEVER_HOST_ONLY").unwrap_or_default())
  caught_by: [no-host-environment/command]
  observed: LEVER_HOST_ONLY
  batch: host-a

- name: state-directory-open
  weakens: A bring-up leaves the state directory open to other users
  file: src/host/instance/lock.rs
  from: self.close_state_dir()?;
  to: std::fs::set_permissions(self.config.state_dir(), PermissionsExt::from_mode(0o755))?;
  caught_by: [live-state-private/directory, state-stays-private/closed-again]
  batch: host-a

- name: broker-secrets-readable
  weakens: Other users can read the token key and the admin token
  file: src/host/broker/auth/keys.rs
  from: files::write_synced(path, secret.as_bytes())?;
  to: |-
    files::write_synced(path, secret.as_bytes())?;
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
  caught_by: [live-state-private/token-key, live-state-private/admin-token]
  batch: host-a

- name: ca-key-readable
  weakens: Other users can read the CA's key
  file: src/host/broker/auth/ca.rs
  from: files::write_synced(&key_path, key.as_bytes())?;
  to: |-
    files::write_synced(&key_path, key.as_bytes())?;
    std::fs::set_permissions(&key_path, std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
  caught_by: [live-state-private/ca-key]
  batch: host-a

- name: audit-log-readable
  weakens: Other users can read the audit log
  file: src/host/broker/audit/file.rs
  from: let size = file.metadata()?.len();
  to: |-
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    let size = file.metadata()?.len();
  caught_by: [live-state-private/records]
  observed: the audit log
  batch: host-a

# The disk and the monitor's socket get their modes from the umask, so this mutant sets that too.
- name: vm-directory-open
  weakens: Other users can read the VM's disk and see its control sockets
  file: src/host/backend/qemu/mod.rs
  from: files::private_dir(self.vm.dir())?;
  to: |-
    files::private_dir(self.vm.dir())?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    fs::set_permissions(self.vm.dir(), std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
  caught_by: [live-vm-files/sockets, live-vm-files/disk]
  batch: host-a

- name: start-ignores-the-firewall
  weakens: An agent or a command starts although the firewall has drifted
  file: src/host/instance/check.rs
  from: if let Some(drift) = check.firewall.drift.first() {
  to: if let Some(drift) = check.firewall.drift.first().filter(|_| false) {
  caught_by: [start-needs-checks/rule-stops-a-command, start-needs-checks/rule-stops-an-agent]
  batch: host-a

- name: start-ignores-the-mounts
  weakens: An agent or a command starts although the guest has an extra mount
  file: src/host/instance/check.rs
  from: refuse_if_drifted(check.config_drift)?;
  to: let _ = refuse_if_drifted(check.config_drift);
  caught_by: [start-needs-checks/mount-stops-a-command]
  batch: host-a

- name: agent-may-pull
  weakens: Podman may pull an agent's image
  file: src/protocol/control/containers.rs
  from: --pull=never --init
  to: --pull=missing --init
  caught_by: [agent-container/policies]
  observed: --pull=missing
  batch: host-a

- name: tickets-on-the-disk
  weakens: An agent's ticket and OAuth token are written to the guest's disk
  file: src/guest/control/run_user.rs
  from: self.runtime_dir().join("lever")
  to: self.0.dir.join("inputs")
  caught_by: [agent-container/ticket-in-memory]
  batch: host-a
