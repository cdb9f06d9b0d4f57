//! The `lima` backend, which drives `limactl`. Lima uses vz on macOS and QEMU on Linux.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "macos.rs")]
mod host;
mod realized;
mod template;

use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{
    Backend, EMULATED, Halt, Machine, OLD_SHARE_WARNING, Profile, RESTART, State, claim,
    refuse_if_drifted,
};
use crate::config::BackendKind;
use crate::host::backend::packages;
use crate::host::instance::setup;
use crate::host::programs;
use crate::host::programs::require;
use crate::policy::Aliases;
use crate::util::process::{Cmd, Error, STALL_LIMIT, interrupted, wait_until};
use crate::util::text::shell_word;
use crate::util::{files, progress};

const OLDEST: [u32; 2] = [2, 0];
const AGENT_SOCKET_FIXED: [u32; 3] = [2, 1, 3];
const QUERY_LIMIT: Duration = STALL_LIMIT;
const START_LIMIT: Duration = Duration::from_secs(3600);

/// Restricts the guest agent's socket to Lima's own user. Before Lima 2.1.3, anyone who can open
/// that socket can act as root.
const POST_BOOT: &str = r#"
systemctl is-system-running --wait >/dev/null || true
socket=/run/lima-guestagent.sock
[ ! -S $socket ] || { chown "$LIMA_USER" $socket && chmod 600 $socket; }"#;

pub struct Lima {
    machine: Machine,
}

/// One line of `limactl list --json`.
#[derive(Deserialize)]
struct Instance {
    name: String,
    status: String,
    dir: PathBuf,
    #[serde(default)]
    config: serde_json::Value,
}

impl Lima {
    pub fn new(machine: Machine) -> Self {
        Self { machine }
    }

    /// Returns the `LIMA_HOME` to use: the `lima` directory in the instance's state if that exists,
    /// and otherwise the user's own.
    fn home(&self) -> PathBuf {
        let own = Some(self.machine.state_dir.join("lima")).filter(|own| own.is_dir());
        let shared = || {
            std::env::var_os("LIMA_HOME")
                .filter(|home| !home.is_empty())
                .map(PathBuf::from)
        };
        own.or_else(shared)
            .unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".lima"))
    }

    fn limactl(&self) -> Result<Cmd> {
        ensure!(
            !nix::unistd::geteuid().is_root(),
            "Lima does not run as root; run Lever as an ordinary user"
        );
        let program = require(
            "limactl",
            "install Lima 2.1.3 or later, such as with `brew install lima`",
        )?;
        Ok(programs::command(program)
            .pass_env(&["HOME", "XDG_CACHE_HOME"])
            .env("LIMA_HOME", self.home())
            .dir("/".as_ref()))
    }

    fn instance(&self) -> Result<Option<Instance>> {
        if !self.dir().exists() {
            return Ok(None);
        }
        let listed = self
            .limactl()?
            .args(["list", "--json", &self.machine.name])
            .run(QUERY_LIMIT)?;
        let instance: Instance =
            serde_json::from_str(&listed).context("`limactl list --json` printed no instance")?;
        ensure!(
            instance.name == self.machine.name,
            "`limactl list` described a different machine, {}",
            instance.name
        );
        Ok(Some(instance))
    }

    fn dir(&self) -> PathBuf {
        self.home().join(&self.machine.name)
    }

    fn create(&self, kvm: bool) -> Result<()> {
        // Lima would expand `{{` in a mount's location as a template.
        ensure!(
            !self
                .machine
                .tree
                .iter()
                .any(|tree| tree.to_string_lossy().contains("{{")),
            "Lima cannot mount a path with `{{{{` in it; move the tree"
        );
        let image = host::image()?;
        let machine = Machine {
            resources: self.machine.resources_under(kvm),
            ..self.machine.clone()
        };
        let template = template::render(&machine, image.as_ref().map(|image| (image.dir(), kvm)));
        let path = self.machine.state_dir.join("lima-template.yaml");
        files::write_synced(&path, &serde_json::to_vec_pretty(&template)?)?;
        let create = host::with_qemu_options(self.limactl()?, &self.machine, kvm)?.pass_env(&[
            "http_proxy",
            "https_proxy",
            "no_proxy",
        ]);
        let create = create
            .args(["create", "--tty=false", "--name", &self.machine.name])
            .arg(&path);
        progress::step("Creating the Lima machine", || create.run(START_LIMIT))
            .map(drop)
            .context("cannot create the machine")
    }

    fn wait_for_guest(&self) -> Result<()> {
        let answers = || {
            ensure!(
                self.state()? == State::Running,
                "the machine stopped while it booted; run `lever apply`"
            );
            Ok(self.root_shell("true", false)?.run(QUERY_LIMIT).is_ok())
        };
        ensure!(
            wait_until(START_LIMIT, answers)?,
            "the guest does not answer; {RESTART}"
        );
        Ok(())
    }

    fn on_machine(&self, args: &[&str]) -> Result<()> {
        self.limactl()?
            .args(args)
            .arg(&self.machine.name)
            .run(Duration::from_secs(300))?;
        Ok(())
    }
}

impl Backend for Lima {
    fn profile(&self) -> Profile {
        Profile {
            alias: "host.lima.internal",
            usual_aliases: Aliases {
                v4: [192, 168, 5, 2].into(),
                v6: None,
            },
            alias_needs_dns: false,
            has_stock_guest: cfg!(target_os = "macos"),
            attaches_ready_image: false,
            post_boot_script: setup::with_inputs(&[("LIMA_USER", template::USER)], POST_BOOT),
            resolvers: host::RESOLVERS,
            console: Some(self.dir().join(host::CONSOLE)),
        }
    }

    fn version(&self) -> Result<String> {
        let version = super::version::parse_at_least(
            &self.limactl()?.arg("--version").run(QUERY_LIMIT)?,
            "Lima",
            &OLDEST,
        )?;
        host::require_programs()?;
        static WARNED: Once = Once::new();
        if super::version::is_before(&version, &AGENT_SOCKET_FIXED) {
            WARNED.call_once(|| {
                progress::warn(format_args!(
                    "in Lima {version} any guest user can become root through the guest agent's socket \
                     (GHSA-2j9v-p4xj-cjw2). Lever closes that socket at each bring-up; upgrade to 2.1.3 or later"
                ));
            });
        }
        Ok(version)
    }

    fn fetch(&self) -> Result<()> {
        host::image().map(drop)
    }

    fn state(&self) -> Result<State> {
        Ok(match self.instance()? {
            None => State::Absent,
            Some(instance) if instance.status == "Running" => State::Running,
            Some(_) => State::Stopped,
        })
    }

    fn start(&self) -> Result<()> {
        let instance = self.instance()?;
        let is_cached = instance.as_ref().is_some_and(|instance| {
            self.machine.tree.is_some()
                && instance.config["mountType"] == "9p"
                && instance.config["mounts"][0]["9p"]["cache"] != template::CACHE
        });
        if instance
            .as_ref()
            .is_some_and(|instance| instance.status == "Running")
        {
            if is_cached {
                progress::warn(format_args!("{OLD_SHARE_WARNING}; {RESTART}"));
            }
            claim::record(BackendKind::Lima, &self.machine)?;
            return if self.machine.was_left_booting() {
                self.machine.booting(|| self.wait_for_guest())
            } else {
                Ok(())
            };
        }
        self.version()?;
        let kvm = host::use_kvm(&self.machine, &self.dir())?;
        claim::record(BackendKind::Lima, &self.machine)?;
        match instance {
            None => self.create(kvm)?,
            // Lima reports a broken machine, which has lost some of its processes.
            Some(instance) if instance.status != "Stopped" => {
                self.on_machine(&["stop", "--force"])?
            }
            Some(_) => {}
        }
        if is_cached {
            let uncache = format!(r#".mounts[0]["9p"].cache = "{}""#, template::CACHE);
            self.on_machine(&["edit", "--tty=false", "--set", &uncache])?;
        }
        // Check before starting: a global Lima config can make the start run commands on the host.
        refuse_if_drifted(self.config_drift()?)?;
        let start = host::with_qemu_options(self.limactl()?, &self.machine, kvm)?;
        let start = start.args(["start", "--tty=false", "--timeout=30m", &self.machine.name]);
        self.machine.booting(|| match start.run(START_LIMIT) {
            // Lima times out on a slow guest's helpers, but leaves the guest running. Keep waiting,
            // because the bring-up checks the guest anyway.
            Err(error @ Error::Failed { .. }) if self.state()? == State::Running => {
                progress::warn(format_args!(
                    "still waiting for the guest, although {error}"
                ));
                self.wait_for_guest()
            }
            started => started.map(drop).context("the guest did not start"),
        })
    }

    fn accel(&self) -> Result<String> {
        let instance = self.instance()?.context("there is no machine")?;
        host::accel(
            &instance.dir,
            instance.config["vmType"].as_str().unwrap_or_default(),
        )
    }

    fn config_drift(&self) -> Result<Vec<String>> {
        let Some(instance) = self.instance()? else {
            return Ok(Vec::new());
        };
        let mut found = realized::config_drift(&instance.config, &self.machine);
        if let Some(last) = found.last_mut() {
            let (global, own) = (self.home().join("_config"), instance.dir.join("lima.yaml"));
            *last += &format!(
                "\n  Lima reads these settings from {} and the files in {}",
                own.display(),
                global.display()
            );
        }
        let is_running = instance.status == "Running";
        if is_running && !self.machine.permits_emulation() && self.accel()? == "tcg" {
            found.push(format!("{EMULATED}; {RESTART}"));
        }
        Ok(found)
    }

    /// Runs `ssh` with Lima's SSH config, which is several times faster than `limactl shell`.
    fn root_shell(&self, script: &str, terminal: bool) -> Result<Cmd> {
        let ssh = programs::command(packages::require("ssh")?)
            .arg("-F")
            .arg(self.dir().join("ssh.config"));
        let options = [
            "ForwardAgent=no",
            "ForwardX11=no",
            "EscapeChar=none",
            "LogLevel=ERROR",
            "ConnectTimeout=300",
        ];
        Ok(ssh
            .args(options.iter().flat_map(|option| ["-o", option]))
            .args([
                if terminal { "-tt" } else { "-T" },
                "--",
                &format!("lima-{}", self.machine.name),
                &format!("cd / && exec sudo -n /bin/sh -c {}", shell_word(script)),
            ]))
    }

    fn stop(&self, how: Halt) -> Result<()> {
        // Also stop a broken machine, which has lost only some of its processes.
        let Some(instance) = self
            .instance()?
            .filter(|instance| instance.status != "Stopped")
        else {
            return Ok(());
        };
        claim::require(self, &self.machine)?;
        if how == Halt::Shutdown && instance.status == "Running" {
            match self.on_machine(&["stop"]) {
                Ok(()) => return Ok(()),
                Err(error) if interrupted() => return Err(error),
                Err(error) => progress::warn(format_args!(
                    "the guest did not shut down, so Lever is forcing it off: {error:#}"
                )),
            }
        }
        self.on_machine(&["stop", "--force"])
    }

    fn destroy(&self) -> Result<()> {
        if !self.dir().exists() {
            return Ok(());
        }
        claim::require(self, &self.machine)?;
        self.on_machine(&["delete", "--force"])?;
        // An interrupted `limactl create` leaves a directory that `limactl delete` does not remove.
        files::remove_dir(&self.dir())
    }
}
