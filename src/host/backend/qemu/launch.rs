//! Builds QEMU's command line, and starts QEMU without privileges.
//!
//! QEMU may run as a user who cannot enter the state directory or the cache, so Lever opens every
//! file and passes it as a descriptor. No path of the user's appears in a QEMU option.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, fchown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::monitor::{self, Monitor};
use super::{file_server, inspect, network, ssh};
use crate::config::Resources;
use crate::host::backend::image::KernelHost;
use crate::host::backend::image::ready::Pinned;
use crate::host::backend::{arch, image, packages};
use crate::host::network::host_firewall::HostLayer;
use crate::host::{confinement, programs};
use crate::util::process::{Cmd, Daemon, check, wait_until};
use crate::util::{process, text};

pub const DISK: &str = "disk.qcow2";
pub const CONSOLE: &str = "console.log";
/// QEMU's ids for the tree's virtiofs device, and for its connection to the file server.
pub const SHARE_DEVICE: &str = "share";
pub const SHARE_CHARDEV: &str = "tree";
const MONITOR: &str = "qmp.sock";
const BOOT_LIMIT: Duration = Duration::from_secs(3600);
const BOOT_MESSAGE_LIMIT: Duration = Duration::from_secs(90);
const BOOT_FAILURE_ADVICE: &str = "Run `lever stop` and try again. If the boot fails again, the disk may be damaged: \
                      run `lever image build --force` and `lever destroy`";
pub const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Hardware {
    pub kvm: bool,
    pub nested_virt: bool,
    cpus: u32,
    memory_mib: u64,
    owner: (u32, u32),
    /// The machine is removed when the command ends.
    #[serde(skip)]
    pub is_temporary: bool,
    #[serde(skip)]
    pub has_ready_image: bool,
}

/// What a machine gets from the host, besides its own disk.
#[derive(Clone, Copy)]
pub struct Attached<'a> {
    pub tree: Option<&'a Path>,
    pub ready_image: Option<&'a Pinned>,
}

impl Hardware {
    pub fn new(resources: Resources, kvm: bool, owner: (u32, u32)) -> Result<Self> {
        let Resources {
            cpus,
            memory_mib,
            nested_virt,
            ..
        } = resources;
        ensure!(
            kvm || !nested_virt,
            "nested_virt needs KVM; remove it, or `accel: tcg`, from the config"
        );
        Ok(Self {
            kvm,
            nested_virt,
            cpus,
            memory_mib,
            owner,
            is_temporary: false,
            has_ready_image: false,
        })
    }

    pub fn cpu(&self) -> &'static str {
        match (self.kvm, self.nested_virt) {
            (true, true) => "host",
            (true, false) => arch::HOST.kvm_cpu,
            (false, _) => arch::HOST.emulated_cpu,
        }
    }

    /// Returns the QEMU options that define the virtual hardware. They are part of a snapshot's
    /// cache key.
    pub fn options(&self) -> Vec<String> {
        let (accel, cpu) = (
            if self.kvm { "kvm" } else { "tcg,thread=multi" },
            self.cpu(),
        );
        let (machine, cpus, memory) = (arch::HOST.machine, self.cpus, self.memory_mib);
        let vmgenid = if arch::HOST.has_vmgenid {
            " -device vmgenid"
        } else {
            ""
        };
        let card = network::card_options();
        let options = format!(
            "-machine {machine},memory-backend=memory -accel {accel} -cpu {cpu} -smp {cpus} -m {memory} \
             -object memory-backend-memfd,id=memory,size={memory}M,share=on \
             -device virtio-blk-pci,drive=disk {card} \
             -device pcie-root-port,id=share-port,chassis=1 -device virtio-rng-pci{vmgenid} \
             -serial chardev:console -mon monitor,mode=control"
        );
        let mut options: Vec<_> = options.split(' ').map(str::to_owned).collect();
        if self.has_ready_image {
            options.extend(["-device", "virtio-blk-pci,drive=ready-image"].map(str::to_owned));
        }
        let host = match (self.kvm, self.is_temporary) {
            (true, _) => KernelHost::Hypervisor,
            (false, false) => KernelHost::Emulator,
            (false, true) => KernelHost::TemporaryEmulator,
        };
        let kernel = image::kernel_args(host)
            + " lever.qemu cloud-init=disabled systemd.mask=ssh.service systemd.show_status=yes";
        options.extend(["-append".to_owned(), kernel]);
        options
    }
}

/// A machine's directory, and the three processes that run it.
pub struct Vm {
    dir: PathBuf,
    pub process: Daemon,
    pub file_server: Daemon,
    pub network: Daemon,
    dies_with_lever: bool,
}

impl Vm {
    pub fn new(dir: PathBuf, dies_with_lever: bool) -> Self {
        Self {
            process: Daemon::new(&dir, "qemu"),
            file_server: Daemon::new(&dir, "file-server"),
            network: Daemon::new(&dir, "network"),
            dir,
            dies_with_lever,
        }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// Starts the machine's processes with new SSH keys, and waits for the guest. If `memory` is
    /// given, restores the guest from that snapshot.
    pub fn boot(&self, hardware: Hardware, attached: Attached, memory: Option<File>) -> Result<()> {
        let keys = ssh::new_keys(&self.dir)?;
        let mut qemu = unprivileged_command(hardware.owner, hardware.kvm)?.args(hardware.options());
        let mut pass_fd = |file: OwnedFd| format!("/proc/self/fd/{}", qemu.inherit(file));
        let read = |path: &Path| {
            File::open(path).with_context(|| format!("cannot open {}", path.display()))
        };
        let _ = fs::remove_file(self.path(CONSOLE));

        let base = json!({"driver": "file", "filename": pass_fd(read(&self.path(image::DISK))?.into()), "locking": "off"});
        let disk = json!({
            "node-name": "disk", "driver": "qcow2", "discard": "unmap",
            "file": {"driver": "file", "filename": pass_fd(self.open_writable(DISK, hardware.owner)?)},
            "backing": {"driver": "qcow2", "read-only": true, "file": base, "backing": null},
        });
        let mut options = vec![
            ("-blockdev", disk.to_string()),
            ("-kernel", pass_fd(read(&self.path(image::KERNEL))?.into())),
            ("-initrd", pass_fd(read(&self.path(image::INITRD))?.into())),
            (
                "-fw_cfg",
                format!(
                    "name=opt/lever/host_key,file={}",
                    pass_fd(memory_file(&keys.host_key)?)
                ),
            ),
            (
                "-fw_cfg",
                format!(
                    "name=opt/lever/authorized_key,file={}",
                    pass_fd(memory_file(&keys.authorized)?)
                ),
            ),
            (
                "-chardev",
                format!(
                    "file,id=console,path={}",
                    pass_fd(self.open_writable(CONSOLE, hardware.owner)?)
                ),
            ),
        ];
        if let Some(image) = attached.ready_image {
            let file = json!({"driver": "file", "filename": pass_fd(read(&image.disk())?.into()), "locking": "off"});
            let disk = json!({"node-name": "ready-image", "driver": "raw", "read-only": true, "file": file});
            options.push(("-blockdev", disk.to_string()));
        }
        let _ = fs::remove_file(self.path(MONITOR));
        let monitor = qemu.inherit(self.with_socket_path(MONITOR, UnixListener::bind)?);
        if let Some(tree) = attached.tree {
            let share = qemu.inherit(file_server::start(self, tree, hardware.owner)?);
            options.push(("-chardev", format!("socket,id={SHARE_CHARDEV},fd={share}")));
        }
        options.push((
            "-chardev",
            format!("socket,id=monitor,fd={monitor},server=on,wait=off"),
        ));
        let link = qemu.inherit(network::start(self, hardware.owner)?);
        options.extend(network::link_options(link).map(|value| ("-netdev", value)));
        let is_cold = memory.is_none();
        if let Some(mut memory) = memory {
            // Recent versions of QEMU accept only a stream for `-incoming`, not a regular file.
            let (mut ours, theirs) = UnixStream::pair()?;
            options.push(("-incoming", format!("fd:{}", qemu.inherit(theirs))));
            std::thread::spawn(move || std::io::copy(&mut memory, &mut ours));
        }
        let qemu = options
            .into_iter()
            .fold(qemu, |qemu, (option, value)| qemu.arg(option).arg(value));
        let qemu = confinement::qemu(qemu, &program()?)?;
        self.process.start(qemu, self.dies_with_lever)?;
        if is_cold {
            self.wait_for_boot_message(0)?;
        }
        self.finish_starting()
    }

    /// Waits until the guest accepts SSH logins. Returns at once if a login has succeeded since
    /// QEMU started.
    pub fn finish_starting(&self) -> Result<()> {
        if ssh::is_ready(&self.dir) {
            return Ok(());
        }
        self.wait_for_guest().map_err(|error| {
            if process::interrupted() {
                return error;
            }
            let log_tails = [self.process.log_tail(), text::tail(&self.console(), 5)];
            anyhow!(
                "the guest did not start: {error:#}\n{}\n{BOOT_FAILURE_ADVICE}",
                log_tails.join("\n").trim()
            )
        })
    }

    /// Runs `order`, which reboots the guest, and waits until the next boot has probably finished.
    pub fn reboot(&self, order: &dyn Fn() -> Result<()>) -> Result<()> {
        let earlier_boots = finished_boots(&self.console());
        order()?;
        // The shared connection dies with the guest, and a command would wait for its timeout.
        ssh::close_connection(&self.dir)?;
        self.wait_for_boot_message(earlier_boots)
    }

    pub fn monitor(&self) -> Result<Monitor> {
        Monitor::new(self.with_socket_path(MONITOR, |path| monitor::connect(path.as_ref()))?)
    }

    /// Hot-plugs the tree's virtiofs device if it is missing. The device is added after the boot,
    /// because QEMU cannot snapshot a VM that has it.
    pub fn attach_tree_device(&self) -> Result<()> {
        let mut monitor = self.monitor()?;
        let devices = monitor.children("/machine/peripheral")?;
        if devices.iter().any(|(name, _)| name == SHARE_DEVICE) {
            return Ok(());
        }
        let device = json!({
            "driver": "vhost-user-fs-pci", "id": SHARE_DEVICE, "bus": "share-port",
            "chardev": SHARE_CHARDEV, "tag": "lever",
        });
        monitor.execute("device_add", device).with_context(|| {
            format!(
                "cannot share the tree; the file server said: {}",
                self.file_server.log_tail()
            )
        })?;
        Ok(())
    }

    fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path(CONSOLE)).unwrap_or_default()).into_owned()
    }

    /// Waits until the console shows one more finished boot than `earlier_boots`. It gives up
    /// quietly, because only an SSH login can tell whether the guest works.
    ///
    /// A login must not be tried sooner. A connection to a guest with no network is retried at
    /// growing intervals, so the login would succeed later.
    fn wait_for_boot_message(&self, earlier_boots: usize) -> Result<()> {
        wait_until(BOOT_MESSAGE_LIMIT, || {
            let has_booted = finished_boots(&self.console()) > earlier_boots;
            Ok::<_, process::Error>(has_booted || !self.process.is_running())
        })?;
        Ok(())
    }

    fn wait_for_guest(&self) -> Result<()> {
        let mut monitor = self.monitor()?;
        wait_until(BOOT_LIMIT, || {
            Ok::<_, anyhow::Error>(monitor.status()? != "inmigrate")
        })?;
        monitor.execute("cont", json!({}))?;
        if inspect::has_user_network(self)? {
            ssh::set_port(&self.dir, monitor.forwarded_port()?)?;
        }
        // A boot can take minutes, so release the monitor between polls for other commands to use.
        drop(monitor);
        let status = || self.monitor()?.status();
        let answered = wait_until(BOOT_LIMIT, || match status()?.as_str() {
            "running" if self.console().matches("Kernel panic").count() > 2 => {
                bail!("the guest's kernel keeps crashing")
            }
            "running" if matches!(network::layer(self)?, HostLayer::Dead) => {
                bail!(
                    "the network process has exited: {}",
                    self.network.log_tail()
                )
            }
            "running" => ssh::try_login(&self.dir),
            status => bail!("QEMU's status is {status}"),
        })?;
        ensure!(answered, "no answer within {} s", BOOT_LIMIT.as_secs());
        Ok(())
    }

    /// Calls `open` with a short path to the socket `name`. A socket's path is limited to about 100
    /// bytes, and the state directory's path may be longer.
    pub fn with_socket_path<T>(
        &self,
        name: &str,
        open: impl FnOnce(String) -> std::io::Result<T>,
    ) -> Result<T> {
        let dir = File::open(&self.dir)?;
        open(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()))
            .with_context(|| format!("cannot use {}", self.path(name).display()))
    }

    fn open_writable(&self, name: &str, (uid, gid): (u32, u32)) -> Result<OwnedFd> {
        let path = self.path(name);
        let file = OpenOptions::new().create(true).append(true).open(&path);
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        if nix::unistd::geteuid().is_root() {
            fchown(&file, Some(uid), Some(gid))?;
        }
        Ok(file.into())
    }
}

/// Fails unless the host has the programs that a QEMU machine needs, under this backend or under
/// Lima.
pub fn require_programs() -> Result<()> {
    arch::require_supported()?;
    packages::require_all(&[arch::HOST.qemu, "qemu-img", "ssh", "ssh-keygen"])
}

pub fn program() -> Result<PathBuf> {
    packages::require(arch::HOST.qemu)
}

/// Builds the command for a sandboxed QEMU with no devices. If Lever runs as root, the child
/// switches to the given uid and gid before it executes QEMU.
pub fn unprivileged_command((uid, gid): (u32, u32), kvm: bool) -> Result<Cmd> {
    let mut qemu = programs::command(program()?).dir(Path::new("/"));
    if nix::unistd::geteuid().is_root() {
        let kvm_group = fs::metadata("/dev/kvm")
            .ok()
            .map(|device| device.gid())
            .filter(|&group| kvm && group != 0);
        // SAFETY: the closure makes only async-signal-safe system calls, on memory that it owns.
        unsafe {
            qemu.before_exec(move || {
                check(libc::setgroups(
                    kvm_group.as_slice().len(),
                    kvm_group.as_slice().as_ptr(),
                ))?;
                check(libc::setgid(gid))?;
                check(libc::setuid(uid))
            });
        }
    }
    Ok(qemu.args([
        "-nodefaults",
        "-no-user-config",
        "-display",
        "none",
        "-sandbox",
        SANDBOX,
    ]))
}

fn finished_boots(console: &str) -> usize {
    let is_end_of_boot =
        |line: &&str| line.contains("Reached target") && line.contains("multi-user.target");
    console.lines().filter(is_end_of_boot).count()
}

fn memory_file(text: &str) -> Result<OwnedFd> {
    let mut file = File::from(memfd_create(c"lever-key", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    Ok(file.into())
}
