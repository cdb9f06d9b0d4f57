//! The `qemu` backend, which runs QEMU directly.
//!
//! All of a machine's files are in `vm/` in the instance's state directory.

pub mod accel;
mod drift;
pub mod file_server;
mod inspect;
pub mod launch;
pub mod monitor;
mod network;
mod snapshot;
mod ssh;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use self::drift::ConfiguredTree;
use self::launch::{Attached, Hardware, Vm};
use super::{Backend, Halt, Machine, OLD_SHARE_WARNING, Profile, RESTART, State, image};
use crate::host::backend::image::ready;
use crate::host::backend::packages;
use crate::host::network::host_firewall::{DEAD_MESSAGE, HostLayer};
use crate::host::network::process::{GATEWAY_V4, GATEWAY_V6, NAME_SERVER};
use crate::host::programs;
use crate::host::tree::Tree;
use crate::policy::Aliases;
use crate::protocol::control::ResolverSource;
use crate::util::process::{Cmd, STALL_LIMIT, interrupted};
use crate::util::{files, progress};

const MACHINE_RECORD: &str = "machine.json";
/// Exists while a new machine starts from a snapshot. Its disk holds nothing yet, and may be partial.
const RESTORING: &str = "restoring";
const OLDEST: [u32; 2] = [6, 2];

/// Finishes a boot. It sets the clock, because a restored guest still has the time of its snapshot.
/// It retries the mount, because the tree's device has only just been hot-plugged. A machine that
/// the first release started has a 9p device instead of virtiofs.
const POST_BOOT: &str = r#"
[ -e /run/lever-attached ] || {
    date -u -s "@$NOW" >/dev/null
    grep -q host.lever.internal /etc/hosts ||
        printf '10.0.2.2 host.lever.internal\nfec0::2 host.lever.internal\n' >>/etc/hosts
    /usr/lib/systemd/systemd-networkd-wait-online --any --ipv4 --ipv6 --timeout=300 --quiet
    set -- -t virtiofs -o nosuid,nodev
    for device in /sys/bus/virtio/devices/*/mount_tag; do
        [ ! -e "$device" ] || set -- -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=none,nosuid,nodev
    done
    tries=0
    [ -z "$HAS_SHARE" ] || mountpoint -q /lever || until said=$(mount "$@" lever /lever 2>&1); do
        [ $((tries += 1)) -lt 1500 ] || { echo "$said" >&2; exit 1; }
        sleep 0.2
    done
    : >/run/lever-attached
}"#;

pub struct Qemu {
    machine: Machine,
    vm: Vm,
}

/// The contents of `machine.json`: the settings that the machine was last started with. Checks
/// ask the running VM instead, wherever they can; see [`inspect`].
#[derive(Serialize, Deserialize)]
struct MachineRecord {
    version: u32,
    /// `None` for a machine with a private copy.
    tree: Option<PathBuf>,
    /// The id of the ready image that is attached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ready_image: Option<String>,
    hardware: Hardware,
    /// False for a machine that shares the tree over 9p.
    #[serde(default)]
    has_file_server: bool,
}

impl Qemu {
    pub fn new(machine: Machine) -> Self {
        Self {
            vm: Vm::new(machine.state_dir.join("vm"), machine.dies_with_lever()),
            machine,
        }
    }

    /// Fails if the VM's directory was deleted while QEMU was running.
    fn require_state(&self) -> Result<MachineRecord> {
        files::read_versioned(&self.vm.path(MACHINE_RECORD), 1)?
            .context("the machine is running, but its state has been deleted; run `lever destroy`")
    }

    fn configured_tree(&self) -> Result<ConfiguredTree> {
        if self.machine.tree_was_replaced()? {
            return Ok(ConfiguredTree::Replaced);
        }
        let tree = self
            .machine
            .tree
            .as_ref()
            .and_then(|tree| Tree::open(tree).ok());
        Ok(tree.map_or(ConfiguredTree::Missing, |tree| {
            ConfiguredTree::Present(tree.id)
        }))
    }

    /// Gets a VM that is already running ready for commands.
    fn resume(&self) -> Result<()> {
        self.vm.monitor()?.resume_after_full_disk()?;
        network::mend(&self.vm, self.machine.owner()?)?;
        // An earlier Lever process may have been killed while it waited for this boot.
        self.vm.finish_starting()?;
        if inspect::uses_9p(&self.vm)? {
            progress::warn(format_args!("{OLD_SHARE_WARNING}; {RESTART}"));
            return Ok(());
        }
        self.attach_tree()
    }

    fn attach_tree(&self) -> Result<()> {
        match self.machine.tree {
            Some(_) => self.vm.attach_tree_device(),
            None => Ok(()),
        }
    }

    /// Asks the guest to power off. If the file server has died, only syncs the guest's disk,
    /// because the guest would hang while unmounting the tree.
    fn shut_down(&self) -> Result<()> {
        self.vm.monitor()?.resume_after_full_disk()?;
        if self.has_lost_file_server()? {
            return Ok(self
                .root_shell("sync --file-system /", false)?
                .run(STALL_LIMIT)
                .map(drop)?);
        }
        self.vm
            .monitor()?
            .execute("system_powerdown", serde_json::json!({}))?;
        ensure!(
            self.vm.process.ends_within(STALL_LIMIT)?,
            "QEMU is still running"
        );
        Ok(())
    }

    /// Creates the machine's disk as an overlay on the image. By default the machine gets hard
    /// links or copies of the image's files, so that pruning the cache does not break the disk.
    fn create_disk(&self, image: &super::cache::CacheEntry) -> Result<()> {
        for name in [image::DISK, image::KERNEL, image::INITRD] {
            let (from, to) = (image.dir().join(name), self.vm.path(name));
            if self.machine.boot.shares_cached_files {
                let _ = fs::remove_file(&to);
                std::os::unix::fs::symlink(&from, &to)
                    .with_context(|| format!("cannot link the image to {}", to.display()))?;
            } else {
                files::link_or_copy(&from, &to)?;
            }
        }
        let size = format!("{}M", self.machine.resources.disk_mib.max(image::DISK_MIB));
        let create = programs::command(packages::require("qemu-img")?);
        let create = create.args([
            "create",
            "-q",
            "-f",
            "qcow2",
            "-F",
            "qcow2",
            "-b",
            image::DISK,
            "disk.new",
            &size,
        ]);
        create.dir(self.vm.dir()).run(STALL_LIMIT)?;
        Ok(fs::rename(
            self.vm.path("disk.new"),
            self.vm.path(launch::DISK),
        )?)
    }
}

impl Backend for Qemu {
    fn profile(&self) -> Profile {
        let now = jiff::Timestamp::now().as_second().to_string();
        Profile {
            alias: "host.lever.internal",
            usual_aliases: Aliases {
                v4: GATEWAY_V4,
                v6: Some(GATEWAY_V6),
            },
            alias_needs_dns: false,
            has_stock_guest: false,
            attaches_ready_image: true,
            post_boot_script: crate::host::instance::setup::with_inputs(
                &[
                    ("NOW", &now),
                    (
                        "HAS_SHARE",
                        self.machine.tree.as_ref().map_or("", |_| "yes"),
                    ),
                ],
                POST_BOOT,
            ),
            resolvers: ResolverSource::Fixed(NAME_SERVER.into()),
            console: Some(self.vm.path(launch::CONSOLE)),
        }
    }

    fn version(&self) -> Result<String> {
        launch::require_programs()?;
        let banner = programs::command(launch::program()?)
            .arg("--version")
            .run(STALL_LIMIT)?;
        super::version::parse_at_least(&banner, "QEMU", &OLDEST)
    }

    fn fetch(&self) -> Result<()> {
        image::ensure().map(drop)
    }

    fn state(&self) -> Result<State> {
        if self.vm.process.is_running() {
            return Ok(State::Running);
        }
        if self.vm.path(launch::DISK).exists() {
            return Ok(State::Stopped);
        }
        Ok(State::Absent)
    }

    fn discard_if_half_made(&self) -> Result<()> {
        if self.vm.path(RESTORING).exists() {
            self.destroy()?;
        }
        Ok(())
    }

    fn start(&self) -> Result<()> {
        let state = self.state()?;
        if state == State::Running {
            return self.resume();
        }
        let (version, owner) = (self.version()?, self.machine.owner()?);
        files::private_dir(self.vm.dir())?;
        let image = (state == State::Absent).then(image::ensure).transpose()?;
        let kernel = image
            .as_ref()
            .map_or(self.vm.dir(), |image| image.dir())
            .join(image::KERNEL);
        let asked = self.machine.resources.accel;
        let kvm = accel::choose(asked, self.machine.boot.may_emulate, &kernel, owner)?;
        let resources = self.machine.resources_under(kvm);
        let mut hardware = Hardware::new(resources, kvm, owner)?;
        hardware.is_temporary = self.machine.boot.is_temporary;
        let ready_image = ready::pinned_for(&self.machine)?;
        hardware.has_ready_image = ready_image.is_some();
        let attached = Attached {
            tree: self.machine.tree.as_deref(),
            ready_image: ready_image.as_ref(),
        };
        if image.is_some() && self.machine.boot.snapshot.is_some() {
            files::write_synced(&self.vm.path(RESTORING), b"")?;
        }
        let record = MachineRecord {
            version: 1,
            tree: self.machine.tree.clone(),
            ready_image: ready_image.as_ref().map(|image| image.id.clone()),
            hardware,
            has_file_server: self.machine.tree.is_some(),
        };
        files::write_synced(
            &self.vm.path(MACHINE_RECORD),
            &serde_json::to_vec_pretty(&record)?,
        )?;
        let created = image.iter().try_for_each(|image| self.create_disk(image));
        let booted = created.and_then(|()| match (&image, &self.machine.boot.snapshot) {
            (Some(image), Some(scripts)) => {
                let recipe = snapshot::Recipe {
                    image,
                    version,
                    resources,
                    hardware,
                    scripts,
                };
                snapshot::start(&self.vm, attached, &recipe, || self.create_disk(image))
            }
            _ => self
                .machine
                .booting(|| self.vm.boot(hardware, attached, None)),
        });
        match (booted, image) {
            (Err(error), Some(image)) if !interrupted() && !image.is_intact() => {
                self.destroy()?;
                image.remove()?;
                Err(error.context(
                    "the cached image was damaged, so Lever removed it; run this command again to rebuild the image",
                ))
            }
            (booted, _) => booted.and_then(|()| {
                let _ = fs::remove_file(self.vm.path(RESTORING));
                self.attach_tree()
            }),
        }
    }

    fn accel(&self) -> Result<String> {
        self.vm.monitor()?.accel()
    }

    fn config_drift(&self) -> Result<Vec<String>> {
        if self.state()? != State::Running {
            return Ok(Vec::new());
        }
        let record = self.require_state()?;
        let mut live = inspect::live_settings(&self.vm)
            .context("cannot check the running machine's settings")?;
        // The first release's command line does not name the tree. If the kernel also hides QEMU's
        // descriptors, the saved record is all there is.
        if let (inspect::SharedDirectory::Hidden, Some(tree)) = (&live.shared, record.tree) {
            live.shared = inspect::SharedDirectory::StartedFor(tree);
        }
        Ok(drift::config_drift(
            &live,
            &self.machine,
            self.configured_tree()?,
        ))
    }

    fn has_lost_file_server(&self) -> Result<bool> {
        let needs_one = self.require_state()?.tree.is_some() || self.machine.tree.is_some();
        Ok(needs_one && !self.vm.file_server.is_running() && !inspect::uses_9p(&self.vm)?)
    }

    fn attached_image(&self) -> Result<Option<String>> {
        Ok(self.require_state()?.ready_image)
    }

    fn host_firewall(&self) -> Result<HostLayer> {
        network::layer(&self.vm)
    }

    fn root_shell(&self, script: &str, terminal: bool) -> Result<Cmd> {
        ensure!(
            !matches!(self.host_firewall()?, HostLayer::Dead) || !self.vm.process.is_running(),
            "{DEAD_MESSAGE}"
        );
        ssh::shell(self.vm.dir(), script, terminal)
    }

    fn reboot(&self, order: &dyn Fn() -> Result<()>) -> Result<()> {
        self.vm.reboot(order)
    }

    fn stop(&self, how: Halt) -> Result<()> {
        if how == Halt::Shutdown && self.vm.process.is_running() {
            match self.shut_down() {
                Err(error) if interrupted() => return Err(error),
                Err(error) => progress::warn(format_args!(
                    "the guest did not shut down, so Lever is forcing it off: {error:#}"
                )),
                Ok(()) => {}
            }
            self.vm.process.stop(Duration::from_secs(10))?;
        }
        self.vm.process.stop(Duration::ZERO)?;
        self.vm.network.stop(Duration::ZERO)?;
        self.vm.file_server.stop(Duration::ZERO)
    }

    fn destroy(&self) -> Result<()> {
        self.stop(Halt::PowerCut)?;
        files::remove_dir(self.vm.dir())
    }
}
