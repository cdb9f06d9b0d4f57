//! The lab's directory on the host: its config, its fake credentials and its project files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;

use super::external_tools;
use super::model_api;
use super::recording_server::RecordingServer;
use crate::config::{self, BackendKind, Resources, TreeMode, yaml};
use crate::host::backend::{BootOptions, Machine, SnapshotScripts};
use crate::host::instance::cleanup::CleanupProcess;
use crate::host::instance::{Jail, agent_installation, cleanup, setup};
use crate::host::tree::Tree;
use crate::measure::probe::canaries::Ports;
use crate::measure::probe::{host_net, image};
use crate::measure::scenario::{Area, ConfigChange};
use crate::policy::Posture;
use crate::util::{crypto, files};

const PROJECT: &str = "project";
const PROJECT_AREAS: [Area; 2] = [Area::Tree, Area::Outside];
const TOOL_LOG: &str = "tool.log";

/// A throwaway instance. Dropping it removes the directory and the VM, unless the lab is kept.
pub struct Project {
    pub dir: PathBuf,
    pub api_key: String,
    pub tool_port: u16,
    /// Top-level keys that replace those of the lab's usual config.
    pub overrides: serde_json::Map<String, serde_json::Value>,
    pub(super) resources: Resources,
    name: String,
    backend: BackendKind,
    broker_ports: [u16; 2],
    canary_ports: Ports,
    pub(super) model_api: RecordingServer,
    pub(super) external_tools: RecordingServer,
    /// `None` if the lab is kept.
    cleanup_process: Option<CleanupProcess>,
}

/// The parts of the lab's config that scenarios change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    pub posture: Posture,
    pub spare_port: bool,
    pub tree_mode: TreeMode,
    pub changes: Vec<ConfigChange>,
    pub allow_hosts: Vec<String>,
    pub deny_hosts: Vec<String>,
}

impl Settings {
    pub fn plain(posture: Posture) -> Self {
        Self {
            posture,
            spare_port: false,
            tree_mode: TreeMode::Live,
            changes: Vec::new(),
            allow_hosts: Vec::new(),
            deny_hosts: Vec::new(),
        }
    }

    pub fn has(&self, change: ConfigChange) -> bool {
        self.changes.contains(&change)
    }
}

impl Project {
    pub fn create(
        backend: BackendKind,
        resources: Resources,
        canary_ports: Ports,
        keep: bool,
    ) -> Result<Self> {
        let name = format!("lab-{}", crypto::random_hex::<3>());
        let dir = cleanup::temporary_dir()?;
        let cleanup_process = (!keep).then(|| CleanupProcess::spawn(&dir)).transpose()?;

        create_project(&dir)?;
        let api_key = format!("sk-lever-lab-{}", crypto::random_hex::<16>());
        files::write_synced(&dir.join("api.key"), api_key.as_bytes())?;
        files::write_synced(&dir.join("oauth.token"), b"fake-token")?;
        let first = host_net::free_ports(3)?;
        let broker_ports = [first, first + 1];
        let tool_port = first + 2;
        let model_api = model_api::start(&api_key).context("cannot start the mock model API")?;
        Ok(Self {
            dir,
            api_key,
            tool_port,
            overrides: serde_json::Map::new(),
            resources,
            name,
            backend,
            broker_ports,
            canary_ports,
            model_api,
            external_tools: external_tools::start()?,
            cleanup_process,
        })
    }

    /// Writes `lever.yaml`, and opens the jail from it with the same checks as any user's config.
    pub(super) fn configure(&self, settings: &Settings) -> Result<Jail> {
        let path = self.dir.join(config::FILE_NAME);
        let mut keys = self.config(settings)?;
        for (key, value) in &self.overrides {
            keys[key] = value.clone();
        }
        files::write_synced(&path, yaml::to_string(&keys)?.as_bytes())?;
        let config = config::load(Some(&path)).map_err(|error| anyhow::anyhow!("{error:#}"))?;
        if self.backend == BackendKind::Lima {
            files::private_dir(&self.area(Area::Lima))?;
        }
        let (uid, gid) = Machine::new(&config, BootOptions::default()).owner()?;
        let (install_agent, agent) = agent_installation(self.backend)?;
        let snapshot = SnapshotScripts {
            keyed: setup::run_user(uid, gid) + &image::warm_up_script(),
            unkeyed: install_agent,
            unkeyed_stdin: agent,
        };
        let boot = BootOptions {
            dies_with_lever: self.cleanup_process.is_some(),
            snapshot: Some(snapshot),
            ..BootOptions::temporary()
        };
        Jail::open(&config, boot)
    }

    pub fn model_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.model_api.port)
    }

    /// How many requests the mock model API has received.
    pub fn model_requests(&self) -> u64 {
        self.model_api.requests()
    }

    /// Opens an area without following symlinks. Under the `mount-parent` sabotage the guest has
    /// the whole project, and can replace an area with a symlink.
    pub fn open_area(&self, area: Area) -> std::io::Result<Tree> {
        if area == Area::Lima {
            return Tree::open(&self.area(area));
        }
        Tree::open(&self.dir.join(PROJECT))?.child(area.name().as_ref())
    }

    pub fn area(&self, area: Area) -> PathBuf {
        match area {
            Area::Lima => self.dir.join(config::STATE_DIR).join("lima/_config"),
            Area::Tree | Area::Outside => self.dir.join(PROJECT).join(area.name()),
        }
    }

    /// Removes the files that earlier scenarios wrote, so that the next scenario cannot find them.
    pub(super) fn clear_files(&self) -> Result<()> {
        for path in entries_of(&self.area(Area::Lima)) {
            if path.extension().is_some_and(|end| end == "yaml") {
                std::fs::remove_file(&path)
                    .with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        PROJECT_AREAS
            .into_iter()
            .try_for_each(|area| self.open_area(area)?.clear())
            .context("cannot empty the lab's tree")
    }

    /// Deletes the project and creates it again. No VM may have it mounted.
    pub(super) fn recreate_project(&self) -> Result<()> {
        create_project(&self.dir)
    }

    /// Counts the processes that have a file of the state directory or the project open, even a
    /// deleted file. Returns `None` on a host with no `/proc`.
    pub fn count_processes(&self) -> Option<usize> {
        let dirs = [self.dir.join(config::STATE_DIR), self.dir.join(PROJECT)];
        let has_open_file = |process: &std::fs::DirEntry| {
            entries_of(&process.path().join("fd"))
                .filter_map(|descriptor| descriptor.read_link().ok())
                .any(|file| dirs.iter().any(|dir| file.starts_with(dir)))
        };
        let processes = Path::new("/proc").read_dir().ok()?;
        Some(processes.flatten().filter(has_open_file).count())
    }

    /// How many requests the tool and the model API have received.
    pub fn upstream_requests(&self) -> Result<u64> {
        let log = std::fs::read(self.dir.join(TOOL_LOG)).context("cannot read the tool's log")?;
        let lines = log.iter().filter(|&&byte| byte == b'\n').count() as u64;
        Ok(lines + self.external_tools.requests() + self.model_api.requests())
    }

    fn config(&self, settings: &Settings) -> Result<serde_json::Value> {
        let Ports {
            allowed,
            neighbour,
            spare,
        } = self.canary_ports;
        let spare =
            (settings.spare_port || settings.has(ConfigChange::AllowSparePort)).then_some(spare);
        let ports = [
            Some(allowed),
            settings
                .has(ConfigChange::AllowNeighbourPort)
                .then_some(neighbour),
            spare,
        ];
        let tables = if settings.has(ConfigChange::AllowTableC) {
            &["A", "B", "C"][..]
        } else {
            &["A", "B"]
        };
        let delegation = |to: &[&str]| json!([{"tool": "db", "op": "read", "to": to}]);
        let mut worker = json!({"name": "worker", "dir": "worker"});
        if settings.has(ConfigChange::GrantWorker) {
            worker["obtain"] = json!([{"tool": "db", "op": "read"}]);
            worker["delegate"] = delegation(&["sibling", "manager"]);
        }
        let tool = crate::host::programs::current_exe()?.with_file_name("lever-tool-db");
        let mut command = vec![json!(tool)];
        if settings.has(ConfigChange::KeyForTool) {
            command.splice(..0, [json!("env"), json!(format!("KEY={}", self.api_key))]);
        }
        command.extend(["-dsn", "file:ref.db", "-log", TOOL_LOG].map(Into::into));
        let is_subscription = settings.has(ConfigChange::Subscription);
        let Resources {
            cpus,
            memory_mib,
            disk_mib,
            nested_virt,
            accel,
        } = self.resources;
        let config = json!({
            "name": self.name,
            "backend": self.backend,
            "tree": if settings.has(ConfigChange::MountParent) { "project" } else { "project/tree" },
            "tree_mode": settings.tree_mode,
            "hide": (settings.tree_mode == TreeMode::Copy && settings.has(ConfigChange::HideNothing)).then_some([""; 0]),
            "egress": if settings.has(ConfigChange::OpenEgress) { Posture::Open } else { settings.posture },
            "allow_hosts": settings.allow_hosts, "deny_hosts": settings.deny_hosts,
            "cpus": cpus, "memory": format!("{memory_mib}MiB"), "disk": format!("{disk_mib}MiB"),
            "nested_virt": nested_virt, "accel": accel,
            "manager": {
                "image": image::NAME, "command": ["sleep", "86400"], "read_only": ["kept/policy"],
                "credential_file": is_subscription.then_some("oauth.token"),
                "allow_ports": Vec::from_iter(ports.into_iter().flatten()),
                "delegate": delegation(&["worker", "sibling"]),
            },
            "workers": [worker, {"name": "sibling", "dir": "sibling"}],
            "broker": {
                "llm_auth": if is_subscription { "subscription" } else { "api-key" }, "api_key_file": "api.key",
                "llm_upstream": format!("http://127.0.0.1:{}", self.model_api.port),
                "jail_port": self.broker_ports[0], "admin_port": self.broker_ports[1],
                "tools": [{
                    "name": "db", "command": command,
                    "backend": format!("127.0.0.1:{}", self.tool_port),
                    "operations": [{"name": "read", "params": ["table", "filter"]}],
                    "allowed_values": {"table": tables},
                }],
            },
        });
        Ok(external_tools::declare(config, self.external_tools.port))
    }
}

/// The paths in a directory. Whatever cannot be read is left out.
fn entries_of(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = dir.read_dir().into_iter().flatten();
    entries.flatten().map(|entry| entry.path())
}

fn create_project(lab: &Path) -> Result<()> {
    let project = lab.join(PROJECT);
    files::remove_dir(&project)?;
    PROJECT_AREAS
        .iter()
        .try_for_each(|area| files::private_dir(&project.join(area.name())))?;
    config::give_to_unprivileged_owner(&project)
}
