//! The throwaway instance that a run measures: its directory, its config and what it talks to.

pub mod apparmor;
mod model_api;
#[cfg(target_os = "linux")]
pub mod seal;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;

use self::model_api::ModelApi;
use super::canaries;
use super::canaries::Ports;
use crate::config;
use crate::config::{BackendKind, Resources, yaml};
use crate::host::backend::Throwaway;
use crate::host::instance::janitor::Janitor;
use crate::host::instance::{Jail, janitor, setup};
use crate::host::tree::Tree;
use crate::measure::scenario::Widening;
use crate::policy::Posture;
use crate::util::files;

/// Where a host cannot be sealed, runs say so.
#[cfg(not(target_os = "linux"))]
pub mod seal {
    pub fn try_out() -> anyhow::Result<()> {
        anyhow::bail!("only Linux has network namespaces")
    }

    pub fn enter() -> anyhow::Result<()> {
        try_out()
    }

    pub fn is_sealed() -> bool {
        false
    }
}

const PROJECT: &str = "project";
const AREAS: [&str; 2] = ["tree", "outside"];
const TOOL_LOG: &str = "tool.log";

pub struct Lab {
    pub dir: PathBuf,
    pub api_key: String,
    pub tool_port: u16,
    pub resources: Resources,
    name: String,
    backend: BackendKind,
    broker_ports: [u16; 2],
    canary_ports: Ports,
    model_api: ModelApi,
    janitor: Option<Janitor>,
}

/// The parts of the lab's config that scenarios change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    pub posture: Posture,
    pub spare_port: bool,
    pub widenings: Vec<Widening>,
}

impl Settings {
    pub fn plain(posture: Posture) -> Self {
        Self {
            posture,
            spare_port: false,
            widenings: Vec::new(),
        }
    }

    pub fn has(&self, widening: Widening) -> bool {
        self.widenings.contains(&widening)
    }
}

impl Lab {
    pub fn create(
        backend: BackendKind,
        resources: Resources,
        canary_ports: Ports,
        keep: bool,
    ) -> Result<Self> {
        let (name, dir) = (
            format!("lab-{}", files::random_hex::<3>()),
            janitor::throwaway_dir()?,
        );
        let janitor = (!keep).then(|| Janitor::hire(&dir)).transpose()?;

        make_project(&dir)?;
        let api_key = format!("sk-lever-lab-{}", files::random_hex::<16>());
        files::write_synced(&dir.join("api.key"), api_key.as_bytes())?;
        files::write_synced(&dir.join("oauth.token"), b"fake-token")?;
        let first = canaries::free_ports(3)?;
        let (broker_ports, tool_port) = ([first, first + 1], first + 2);
        let model_api = ModelApi::start(&api_key).context("cannot start the mock model API")?;
        Ok(Self {
            dir,
            api_key,
            tool_port,
            resources,
            name,
            backend,
            broker_ports,
            canary_ports,
            model_api,
            janitor,
        })
    }

    /// Writes the config, and reads it as any user's is read.
    pub fn jail(&self, settings: &Settings) -> Result<Jail> {
        let path = self.dir.join(config::FILE_NAME);
        files::write_synced(&path, yaml::to_string(&self.config(settings)?)?.as_bytes())?;
        let config = config::load(Some(&path)).map_err(|error| anyhow::anyhow!("{error:#}"))?;
        if self.backend == BackendKind::Lima {
            files::private_dir(&self.area("lima"))?;
        }
        let (uid, gid) = crate::host::backend::Machine::new(&config, None).owner()?;
        let warm_up = setup::run_user(uid, gid) + &super::guest::warm_up();
        Jail::open(
            config,
            Some(Throwaway {
                warm_up,
                head_start: crate::host::instance::agent_installation(self.backend)?,
                kept: self.janitor.is_none(),
            }),
        )
    }

    /// Under a sabotage the guest has the whole project, and can put a symlink in the place of an area.
    pub fn open_area(&self, area: &str) -> std::io::Result<Tree> {
        match area {
            "lima" => Tree::open(&self.area(area)),
            _ => Tree::open(&self.dir.join(PROJECT))?.child(area.as_ref()),
        }
    }

    pub fn area(&self, area: &str) -> PathBuf {
        match area {
            "lima" => self.dir.join(config::STATE_DIR).join("lima/_config"),
            _ => self.dir.join(PROJECT).join(area),
        }
    }

    /// Leaves nothing of one scenario's for the next to mistake for its own.
    pub fn clear_files(&self) -> Result<()> {
        let global = self
            .area("lima")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        for planted in global.filter(|path| path.extension().is_some_and(|end| end == "yaml")) {
            std::fs::remove_file(&planted)
                .with_context(|| format!("cannot remove {}", planted.display()))?;
        }
        AREAS
            .iter()
            .try_for_each(|area| self.open_area(area)?.clear())
            .context("cannot empty the lab's tree")
    }

    /// Makes the project anew. No machine may have it.
    pub fn reset_project(&self) -> Result<()> {
        make_project(&self.dir)
    }

    /// How many processes have the instance's state or tree open, deleted or not. Linux alone can tell.
    pub fn holders(&self) -> Option<usize> {
        let places = [self.dir.join(config::STATE_DIR), self.dir.join(PROJECT)];
        let holds = |process: &std::fs::DirEntry| {
            let files = process
                .path()
                .join("fd")
                .read_dir()
                .into_iter()
                .flatten()
                .flatten();
            files
                .filter_map(|file| file.path().read_link().ok())
                .any(|file| places.iter().any(|place| file.starts_with(place)))
        };
        Some(
            Path::new("/proc")
                .read_dir()
                .ok()?
                .flatten()
                .filter(holds)
                .count(),
        )
    }

    /// How many requests the tool and the model API have received.
    pub fn passed_on(&self) -> Result<u64> {
        let log = std::fs::read(self.dir.join(TOOL_LOG)).context("cannot read the tool's log")?;
        Ok(log.iter().filter(|&&byte| byte == b'\n').count() as u64 + self.model_api.requests())
    }

    fn config(&self, settings: &Settings) -> Result<serde_json::Value> {
        let Ports {
            allowed,
            neighbour,
            spare,
        } = self.canary_ports;
        let spare =
            (settings.spare_port || settings.has(Widening::AllowSparePort)).then_some(spare);
        let ports = [
            Some(allowed),
            settings
                .has(Widening::AllowNeighbourPort)
                .then_some(neighbour),
            spare,
        ];
        let tables = if settings.has(Widening::AllowTableC) {
            &["A", "B", "C"][..]
        } else {
            &["A", "B"]
        };
        let delegation = |to: &[&str]| json!([{"tool": "db", "op": "read", "to": to}]);
        let mut worker = json!({"name": "worker", "dir": "worker"});
        if settings.has(Widening::GrantWorker) {
            worker["obtain"] = json!([{"tool": "db", "op": "read"}]);
            worker["delegate"] = delegation(&["sibling", "manager"]);
        }
        let tool = crate::host::programs::own()?.with_file_name("lever-tool-db");
        let subscribes = settings.has(Widening::Subscription);
        let Resources {
            cpus,
            memory_mib,
            disk_mib,
            nested_virt,
            accel,
        } = self.resources;
        Ok(json!({
            "name": self.name,
            "backend": self.backend,
            "tree": if settings.has(Widening::MountParent) { "project" } else { "project/tree" },
            "egress": if settings.has(Widening::OpenEgress) { Posture::Open } else { settings.posture },
            "cpus": cpus, "memory": format!("{memory_mib}MiB"), "disk": format!("{disk_mib}MiB"),
            "nested_virt": nested_virt, "accel": accel,
            "manager": {
                "image": super::guest::IMAGE, "command": ["sleep", "86400"], "read_only": ["kept/policy"],
                "credential_file": subscribes.then_some("oauth.token"),
                "allow_ports": Vec::from_iter(ports.into_iter().flatten()),
                "delegate": delegation(&["worker", "sibling"]),
            },
            "workers": [worker, {"name": "sibling", "dir": "sibling"}],
            "broker": {
                "llm_auth": if subscribes { "subscription" } else { "api-key" }, "api_key_file": "api.key",
                "llm_upstream": format!("http://127.0.0.1:{}", self.model_api.port),
                "jail_port": self.broker_ports[0], "admin_port": self.broker_ports[1],
                "tools": [{
                    "name": "db", "command": [tool, "-dsn", "file:ref.db", "-log", TOOL_LOG],
                    "backend": format!("127.0.0.1:{}", self.tool_port),
                    "operations": [{"name": "read", "params": ["table", "filter"]}],
                    "allowed_values": {"table": tables},
                }],
            },
        }))
    }
}

fn make_project(lab: &Path) -> Result<()> {
    let project = lab.join(PROJECT);
    files::remove_dir(&project)?;
    AREAS
        .iter()
        .try_for_each(|area| files::private_dir(&project.join(area)))?;
    config::give_to_unprivileged_owner(&project)
}
