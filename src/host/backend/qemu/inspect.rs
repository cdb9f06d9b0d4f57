//! Reads the settings of a running VM from QEMU and the kernel, and not from Lever's own files.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::unistd::Pid;
use serde_json::json;

use super::file_server;
use super::launch::{SHARE_CHARDEV, SHARE_DEVICE, Vm};
use super::monitor::Monitor;
use crate::host::backend::arch;
use crate::host::tree::FileId;

/// QEMU lists the devices that have an id under the first path, and the others under the second.
const DEVICE_PATHS: [&str; 2] = ["/machine/peripheral", "/machine/peripheral-anon"];
/// Name prefixes of the QEMU devices that share a host directory.
const SHARING_DRIVERS: [&str; 3] = ["vhost-user-fs", "virtio-9p", "usb-mtp"];

#[derive(Debug)]
pub struct LiveSettings {
    pub kvm: bool,
    pub nested_virt: bool,
    pub shared: SharedDirectory,
    /// Each device that shares a host directory, other than the tree's device.
    pub extra_shares: Vec<String>,
}

/// What is known about the directory behind the tree's device.
#[derive(Debug, PartialEq)]
pub enum SharedDirectory {
    /// The serving process has this directory open. `path` is the directory's current path.
    Open {
        id: FileId,
        path: PathBuf,
    },
    /// The file server was started for this path, and the kernel hides its descriptors. That
    /// happens when Lever is root without `CAP_SYS_PTRACE`, as in many containers.
    StartedFor(PathBuf),
    /// QEMU shares a descriptor over 9p, and the kernel hides which directory that is.
    Hidden,
    /// The file server has died, so nothing is shared.
    NotServed,
    Unknown,
}

/// Uses only queries that QEMU also answers while the guest is paused or is being restored.
pub fn live_settings(vm: &Vm) -> Result<LiveSettings> {
    let mut monitor = vm.monitor()?;
    let qemu = vm.process.pid().context("QEMU has exited")?;
    let qemu_args = command_line(qemu)?;
    let fsdevs = fsdev_options(&qemu_args);
    let shared = match fsdevs[..] {
        [] => served_directory(vm),
        [fsdev] => fsdev_directory(qemu, fsdev),
        _ => SharedDirectory::Unknown,
    };
    Ok(LiveSettings {
        kvm: monitor.uses_kvm()?,
        nested_virt: offers_virtualization(&mut monitor)?,
        shared,
        extra_shares: extra_shares(&mut monitor, !fsdevs.is_empty())?,
    })
}

/// Whether the running QEMU shares the tree over 9p, as the first release did. This reads only
/// `/proc`, so it works when QEMU does not answer.
pub fn uses_9p(vm: &Vm) -> Result<bool> {
    let qemu = vm.process.pid().context("QEMU has exited")?;
    Ok(!fsdev_options(&command_line(qemu)?).is_empty())
}

/// Whether the running QEMU was started with its own user network, as the first release did.
pub fn has_user_network(vm: &Vm) -> Result<bool> {
    let args = command_line(vm.process.pid().context("QEMU has exited")?)?;
    let is_user =
        |pair: &[OsString]| pair[0] == "-netdev" && pair[1].as_bytes().starts_with(b"user,");
    Ok(args.windows(2).any(is_user))
}

fn offers_virtualization(monitor: &mut Monitor) -> Result<bool> {
    let cpus = monitor.execute("query-cpus-fast", json!({}))?;
    let cpu = cpus[0]["qom-path"].as_str().context("QEMU lists no CPU")?;
    let objects = [
        (cpu, arch::HOST.cpu_virt_flags),
        ("/machine", arch::HOST.machine_virt_flags),
    ];
    for (path, flags) in objects {
        for flag in flags {
            if monitor.property(path, flag)? != false {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The tree's device may be absent: it is plugged in only after the guest has booted.
fn extra_shares(monitor: &mut Monitor, uses_9p: bool) -> Result<Vec<String>> {
    let mut extra = Vec::new();
    let mut found_tree = false;
    for parent in DEVICE_PATHS {
        for (name, driver) in monitor.children(parent)? {
            if !SHARING_DRIVERS
                .iter()
                .any(|prefix| driver.starts_with(prefix))
            {
                continue;
            }
            let path = format!("{parent}/{name}");
            let is_tree = match driver.as_str() {
                "virtio-9p-pci" => uses_9p,
                "vhost-user-fs-pci" if !uses_9p && name == SHARE_DEVICE => {
                    monitor.property(&path, "chardev")? == SHARE_CHARDEV
                }
                _ => false,
            };
            if is_tree && !found_tree {
                found_tree = true;
            } else {
                extra.push(format!("{driver} at {path}"));
            }
        }
    }
    Ok(extra)
}

fn served_directory(vm: &Vm) -> SharedDirectory {
    let Some(server) = vm.file_server.pid() else {
        return SharedDirectory::NotServed;
    };
    let args = command_line(server).unwrap_or_default();
    match server_directory(server, &args) {
        // The server died while it was being inspected.
        SharedDirectory::Unknown if !vm.file_server.is_running() => SharedDirectory::NotServed,
        directory => directory,
    }
}

/// `args` ends with the fields of [`file_server::FileServerArgs`], in order.
fn server_directory(server: Pid, args: &[OsString]) -> SharedDirectory {
    let Some(command) = args.iter().position(|arg| arg == file_server::COMMAND) else {
        return SharedDirectory::Unknown;
    };
    let (descriptor, path) = (args.get(command + 1), args.get(command + 5));
    descriptor
        .and_then(|descriptor| open_directory(server, descriptor.to_str()?))
        .or_else(|| Some(SharedDirectory::StartedFor(path?.into())))
        .unwrap_or(SharedDirectory::Unknown)
}

/// The first release gave QEMU the tree as an inherited descriptor.
fn fsdev_directory(qemu: Pid, fsdev: &OsStr) -> SharedDirectory {
    fsdev
        .to_string_lossy()
        .split(',')
        .find_map(|option| option.strip_prefix("path=/proc/self/fd/"))
        .map(|descriptor| open_directory(qemu, descriptor).unwrap_or(SharedDirectory::Hidden))
        .unwrap_or(SharedDirectory::Unknown)
}

fn open_directory(process: Pid, descriptor: &str) -> Option<SharedDirectory> {
    let link = format!("/proc/{process}/fd/{}", descriptor.parse::<u32>().ok()?);
    Some(SharedDirectory::Open {
        id: FileId::of(&fs::metadata(&link).ok()?),
        path: fs::read_link(&link).ok()?,
    })
}

fn fsdev_options(args: &[OsString]) -> Vec<&OsStr> {
    args.windows(2)
        .filter(|pair| pair[0] == "-fsdev")
        .map(|pair| pair[1].as_os_str())
        .collect()
}

/// Any user can read this file, even for a process that has changed its uid.
fn command_line(process: Pid) -> Result<Vec<OsString>> {
    let path = format!("/proc/{process}/cmdline");
    let bytes = fs::read(&path).with_context(|| format!("cannot read {path}"))?;
    let args = bytes
        .strip_suffix(b"\0")
        .unwrap_or(&bytes)
        .split(|&byte| byte == 0);
    Ok(args.map(|arg| OsStr::from_bytes(arg).to_owned()).collect())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    fn args(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn the_open_directory_is_found_under_its_current_path() {
        let parent = tempfile::tempdir().unwrap();
        let parent = parent.path().canonicalize().unwrap();
        fs::create_dir(parent.join("tree")).unwrap();
        let tree = fs::File::open(parent.join("tree")).unwrap();
        fs::rename(parent.join("tree"), parent.join("moved")).unwrap();
        let expected = SharedDirectory::Open {
            id: FileId::of(&tree.metadata().unwrap()),
            path: parent.join("moved"),
        };

        let descriptor = tree.as_raw_fd();
        let server = args(&format!("lever serve-tree {descriptor} 9 1 1 /another"));
        assert_eq!(server_directory(Pid::this(), &server), expected);
        let qemu = args(&format!(
            "qemu -fsdev local,id=tree,path=/proc/self/fd/{descriptor} -S"
        ));
        assert_eq!(
            fsdev_directory(Pid::this(), fsdev_options(&qemu)[0]),
            expected
        );
    }

    #[test]
    fn the_servers_argument_is_used_if_its_descriptor_is_unreadable() {
        let directory = |line| server_directory(Pid::this(), &args(line));
        assert_eq!(
            directory("lever serve-tree 99999999 9 1 1 /tree"),
            SharedDirectory::StartedFor("/tree".into())
        );
        assert_eq!(
            directory("lever serve-tree 99999999 9 1 1"),
            SharedDirectory::Unknown
        );
        assert_eq!(directory(""), SharedDirectory::Unknown);
    }
}
