//! The `orbstack` backend, which drives an isolated OrbStack machine through `orb`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{Backend, Halt, Machine, Profile, State, claim};
use crate::config::{Accel, BackendKind};
use crate::host::instance::setup;
use crate::host::programs;
use crate::host::programs::require;
use crate::policy::Aliases;
use crate::protocol::control::ResolverSource;
use crate::util::process::{Cmd, STALL_LIMIT, wait_until};
use crate::util::text;

/// The first version whose isolated machines take `--cpus`, `--memory` and `--disk`.
const OLDEST: [u32; 3] = [2, 2, 0];
const QUERY_LIMIT: Duration = STALL_LIMIT;
const START_LIMIT: Duration = Duration::from_secs(1800);

/// OrbStack's port forwarding settings, both on by default. The first opens a machine's ports on
/// the Mac, and the second extends that to the LAN.
const FORWARDING: [&str; 2] = ["machines.forward_ports", "machines.expose_ports_to_lan"];

/// Moves OrbStack's own user, who has sudo, off the uid that the run user needs. That user's
/// processes are stopped first: they would keep the uid, and `usermod` refuses while any exist.
const POST_BOOT: &str = r#"
holder=$(getent passwd "$RUN_UID") || true
holder=${holder%%:*}
if [ -n "$holder" ] && [ "$holder" != lever ]; then
    loginctl disable-linger "$holder"
    loginctl terminate-user "$holder" 2>/dev/null || true
    systemctl stop "user-$RUN_UID.slice"
    tries=0
    until said=$(usermod --uid 59999 "$holder" 2>&1); do
        [ $((tries += 1)) -lt 120 ] || { echo "$said" >&2; exit 1; }
        sleep 1
    done
fi"#;

/// Prints `booted` once the boot is complete. OrbStack accepts commands before then.
const BOOTED: &str = "case $(systemctl is-system-running --wait 2>/dev/null) in running | degraded) echo booted ;; esac";

pub struct Orbstack {
    machine: Machine,
}

impl Orbstack {
    pub fn new(machine: Machine) -> Self {
        Self { machine }
    }

    /// Builds an `orb` command for this machine. Use it for every command that acts on a machine:
    /// without a name, `orb stop` would stop all of OrbStack.
    fn on_machine(&self, args: &[&str]) -> Result<Cmd> {
        ensure!(
            self.machine.name.starts_with("lever-"),
            "`{}` is not a Lever machine",
            self.machine.name
        );
        Ok(orb()?.args(args).arg(&self.machine.name))
    }

    fn create(&self) -> Result<()> {
        let tree = self
            .machine
            .tree
            .as_ref()
            .map(|tree| tree.to_string_lossy());
        let resources = self.machine.resources;
        ensure!(
            !tree.iter().any(|tree| tree.contains([':', ','])),
            "OrbStack cannot mount a path with `:` or `,` in it; move the tree"
        );
        let size = |mib: u64| {
            if mib.is_multiple_of(1024) {
                format!("{}G", mib / 1024)
            } else {
                format!("{mib}M")
            }
        };
        let (mount, cpus) = (
            tree.map(|tree| format!("{tree}:/lever")),
            resources.cpus.to_string(),
        );
        let (memory, disk) = (size(resources.memory_mib), size(resources.disk_mib));
        let mut args = vec!["create", "--isolated"];
        args.extend(mount.iter().flat_map(|mount| ["--mount", mount]));
        args.extend([
            "--cpus",
            &cpus,
            "--memory",
            &memory,
            "--disk",
            &disk,
            "debian:trixie",
        ]);
        self.on_machine(&args)?
            .run(START_LIMIT)
            .map(drop)
            .context("cannot create the machine")
    }

    /// Returns `None` while the machine is starting or stopping. A machine can get stuck in those
    /// states, so `stop` and `destroy` call this function and not `state`, which waits.
    fn settled_state(&self) -> Result<Option<State>> {
        let mut status = String::new();
        wait_until(STALL_LIMIT, || {
            status = orb()?.arg("status").output(QUERY_LIMIT)?.stdout;
            Ok::<_, anyhow::Error>(status.trim() != "Starting")
        })?;
        ensure!(
            status.trim() == "Running",
            "OrbStack is not running; open the app, or run `orb start`"
        );
        let listed = orb()?.args(["list", "--format", "json"]).run(QUERY_LIMIT)?;
        let records: Option<Vec<Value>> =
            serde_json::from_str(&listed).context("`orb list` printed no list")?;
        let record = records
            .iter()
            .flatten()
            .find(|record| record["name"] == *self.machine.name);
        Ok(match record.map(|record| record["state"].as_str()) {
            None => Some(State::Absent),
            Some(Some("running")) => Some(State::Running),
            Some(Some("starting" | "stopping")) => None,
            Some(_) => Some(State::Stopped),
        })
    }

    fn run_in_guest(&self, script: &str) -> Result<String> {
        let script = format!(
            "export PATH={}\n{script}",
            crate::protocol::control::ROOT_PATH
        );
        Ok(self
            .root_shell(&script, false)?
            .run(START_LIMIT)?
            .trim()
            .to_owned())
    }
}

impl Backend for Orbstack {
    fn profile(&self) -> Profile {
        let uid = self
            .machine
            .owner()
            .map_or(String::new(), |(uid, _)| uid.to_string());
        Profile {
            alias: "host.orb.internal",
            usual_aliases: Aliases {
                v4: [0, 250, 250, 254].into(),
                v6: Some([0xfd07, 0xb51a, 0xcc66, 0xf0, 0, 0, 0, 0xfe].into()),
            },
            alias_needs_dns: true,
            has_stock_guest: true,
            attaches_ready_image: false,
            post_boot_script: setup::with_inputs(&[("RUN_UID", &uid)], POST_BOOT),
            resolvers: ResolverSource::Fixed([0, 250, 250, 200].into()),
            console: None,
        }
    }

    fn version(&self) -> Result<String> {
        let banner = orb()?.arg("version").run(QUERY_LIMIT)?;
        let line = banner
            .lines()
            .find(|line| line.starts_with("Version:"))
            .unwrap_or_default();
        super::version::parse_at_least(line, "OrbStack", &OLDEST)
    }

    fn fetch(&self) -> Result<()> {
        Ok(())
    }

    fn state(&self) -> Result<State> {
        let mut state = None;
        wait_until(STALL_LIMIT, || {
            state = self.settled_state()?;
            Ok::<_, anyhow::Error>(state.is_some())
        })?;
        state.with_context(|| {
            format!(
                "{} is stuck starting or stopping; run `lever stop`",
                self.machine.name
            )
        })
    }

    fn exists(&self) -> Result<bool> {
        Ok(self.settled_state()? != Some(State::Absent))
    }

    fn start(&self) -> Result<()> {
        let state = self.state()?;
        if state == State::Running && !self.machine.was_left_booting() {
            return claim::record(BackendKind::Orbstack, &self.machine);
        }
        self.version()?;
        let accel = self.machine.resources.accel;
        ensure!(
            accel == Accel::Auto,
            "OrbStack does not support `accel: {accel}`; remove it from the config"
        );
        claim::record(BackendKind::Orbstack, &self.machine)?;
        self.machine.booting(|| {
            if state == State::Absent {
                self.create()?;
            }
            // OrbStack starts a stopped machine when it is given a command.
            let booted = wait_until(START_LIMIT, || {
                Ok::<_, anyhow::Error>(self.run_in_guest(BOOTED)? == "booted")
            })?;
            ensure!(booted, "the guest did not finish booting");
            Ok(())
        })
    }

    fn accel(&self) -> Result<String> {
        let has_hypervisor = || {
            programs::command("sysctl")
                .args(["-n", "kern.hv_support"])
                .run(QUERY_LIMIT)
                .is_ok_and(|value| value.trim() == "1")
        };
        Ok(match self
            .run_in_guest("systemd-detect-virt --vm || true")?
            .as_str()
        {
            "qemu" => "tcg",
            "kvm" => "kvm",
            _ if has_hypervisor() => "hvf",
            other => bail!(
                "cannot identify the hypervisor; the guest reports `{}`",
                text::clip(other, 40)
            ),
        }
        .to_owned())
    }

    fn config_drift(&self) -> Result<Vec<String>> {
        if !self.exists()? {
            return Ok(Vec::new());
        }
        let info = self
            .on_machine(&["info", "--format", "json"])?
            .run(QUERY_LIMIT)?;
        let info: Value = serde_json::from_str(&info).context("`orb info` printed no JSON")?;
        Ok(config_drift(&info["record"]["config"], &self.machine))
    }

    fn port_forwarding(&self) -> Result<Option<String>> {
        let is_on = |key| match orb()?.args(["config", "get", key]).run(QUERY_LIMIT)?.trim() {
            "true" => Ok(true),
            "false" => Ok(false),
            other => bail!(
                "OrbStack's {key} is `{}`, which is neither true nor false",
                text::clip(other, 40)
            ),
        };
        if !is_on(FORWARDING[0])? {
            return Ok(None);
        }
        let reach = if is_on(FORWARDING[1])? {
            "this Mac and its LAN"
        } else {
            "this Mac"
        };
        let commands = FORWARDING
            .map(|key| format!("orb config set {key} false"))
            .join(" && ");
        Ok(Some(format!(
            "OrbStack opens each machine's ports on {reach}. To stop that for all of its machines, \
             run this and then restart OrbStack:\n{commands}"
        )))
    }

    /// Uses `env -i`, because `orb` copies some of the Mac's variables into the guest even if its
    /// own environment is empty.
    fn root_shell(&self, script: &str, _terminal: bool) -> Result<Cmd> {
        Ok(self.on_machine(&["-m"])?.args([
            "-u",
            "root",
            "-w",
            "/",
            "/usr/bin/env",
            "-i",
            "/bin/sh",
            "-c",
            script,
        ]))
    }

    fn stop(&self, how: Halt) -> Result<()> {
        if matches!(self.settled_state()?, Some(State::Absent | State::Stopped)) {
            return Ok(());
        }
        claim::require(self, &self.machine)?;
        if how == Halt::PowerCut {
            // Ignore the result: the guest powers off before the command can return an exit code.
            let _ = self
                .root_shell("/usr/bin/systemctl poweroff --force --force", false)?
                .output(QUERY_LIMIT);
            if wait_until(Duration::from_secs(60), || {
                Ok::<_, anyhow::Error>(self.state()? != State::Running)
            })? {
                return Ok(());
            }
        }
        self.on_machine(&["stop"])?.run(Duration::from_secs(300))?;
        Ok(())
    }

    fn destroy(&self) -> Result<()> {
        if self.exists()? {
            claim::require(self, &self.machine)?;
            self.on_machine(&["delete", "--force"])?
                .run(Duration::from_secs(300))?;
        }
        Ok(())
    }
}

/// Builds an `orb` command. `orb` panics without `HOME`.
fn orb() -> Result<Cmd> {
    Ok(
        programs::command(require("orb", "install OrbStack, which is for macOS only")?)
            .pass_env(&["HOME"])
            .dir("/".as_ref()),
    )
}

/// Checks the settings that the user can change after a machine is created.
fn config_drift(config: &Value, machine: &Machine) -> Vec<String> {
    let mounts = config["mounts"].as_array().map_or(&[][..], Vec::as_slice);
    let tree_alone = matches!(mounts, [one] if one["source"] == json!(machine.tree) && one["destination"] == "/lever");
    let checks = [
        ("isolated", config["isolated"] == true, "true"),
        match machine.tree {
            Some(_) => ("mounts", tree_alone, "the tree alone, at /lever"),
            None => ("mounts", mounts.is_empty(), "empty, for a private copy"),
        },
        (
            "forward_ssh_agent",
            config["forward_ssh_agent"] != true,
            "false",
        ),
        (
            "isolate_network",
            config["isolate_network"] != true,
            "false, or the broker is out of reach",
        ),
    ];
    let wrong = checks.into_iter().filter(|(_, right, _)| !right);
    wrong
        .map(|(name, _, wanted)| {
            format!(
                "{name}: should be {wanted}, and is {}",
                text::clip(&config[name].to_string(), 300)
            )
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_drifted_field_is_named() {
        let tree = json!({"source": "/nonexistent", "destination": "/lever"});
        let fields = |config: Value| {
            let found = config_drift(&config, &Machine::placeholder());
            Vec::from_iter(
                found
                    .iter()
                    .map(|line| line.split(':').next().unwrap().to_owned()),
            )
        };
        assert_eq!(fields(json!({"isolated": true, "mounts": [tree]})), [""; 0]);
        assert_eq!(
            fields(json!({"isolated": false, "mounts": [tree], "forward_ssh_agent": true})),
            ["isolated", "forward_ssh_agent"]
        );
        assert_eq!(
            fields(
                json!({"isolated": true, "mounts": [tree, {"source": "/Users", "destination": "/lever/x"}]})
            ),
            ["mounts"]
        );
        assert_eq!(fields(Value::Null), ["isolated", "mounts"]);
    }

    #[test]
    fn no_command_is_made_without_a_machines_name() {
        for name in ["", "--all"] {
            let backend = Orbstack::new(Machine {
                name: name.to_owned(),
                ..Machine::placeholder()
            });
            assert!(
                backend
                    .on_machine(&["stop"])
                    .is_err_and(|error| error.to_string().contains("not a Lever machine"))
            );
        }
    }
}
