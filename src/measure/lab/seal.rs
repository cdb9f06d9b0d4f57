//! The seal: a network namespace with no link to the outside, for this process and its children.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::IpNet;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;

use super::far_side;
use crate::host::broker::process::PROXY_VARIABLES;
use crate::host::programs;
use crate::util::process::{Cmd, STALL_LIMIT, check, wait_until};

const TIMEOUT: Duration = STALL_LIMIT;
const CAP_NET_ADMIN: u32 = 12;

pub(super) const LAN_LINK: &str = "lan0";
/// The addresses that simulate the host's LAN, with a private and a public network in each family.
/// The public networks are documentation ranges.
const LAN: [&str; 4] = [
    "192.168.77.1/24",
    "203.0.113.1/25",
    "2001:db8:77::1/64",
    "fd77::1/64",
];

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// The C library sends each lookup to the daemon that listens here, which is outside the seal.
const NSCD_DIR: &str = "/var/run/nscd";

static ENTERED: AtomicBool = AtomicBool::new(false);
static PRIVATE_RESOLV_CONF: OnceLock<File> = OnceLock::new();

/// Files that are replaced inside the seal. The host's `nsswitch.conf` could send a DNS lookup to a
/// daemon outside the seal.
const PRIVATE_FILES: [(&str, &str); 2] = [
    (RESOLV_CONF, "nameserver 127.0.0.1\n"),
    (
        "/etc/nsswitch.conf",
        "passwd: files systemd sss\ngroup: files systemd sss\nhosts: files dns\n",
    ),
];

/// Tests [`enter`] in a child process, because a failure halfway through cannot be undone.
pub fn test_in_child() -> Result<()> {
    ip()?;
    let child = programs::command(programs::current_exe()?)
        .args(["lab", "try-seal"])
        .output(TIMEOUT)?;
    if child.code == 0 {
        return Ok(());
    }
    let fix = match super::apparmor::install_command() {
        Some(command) => {
            format!(
                "AppArmor restricts user namespaces here; to allow them for Lever alone: {command}"
            )
        }
        None => {
            "The seal needs user namespaces, which the sysctl user.max_user_namespaces must allow"
                .to_owned()
        }
    };
    anyhow::bail!(
        "{}. {fix}",
        child.stderr_tail().trim_start_matches("lever: ")
    )
}

/// Moves this process into new network and mount namespaces. The process must have only one thread.
pub fn enter() -> Result<()> {
    enter_with(|| {})
}

/// Like [`enter`]. If that takes a user namespace, `map_ids` may have its maps written from outside.
/// Each map that is then still empty gets the user's own id alone.
pub fn enter_with(map_ids: impl FnOnce()) -> Result<()> {
    let (uid, gid) = (nix::unistd::geteuid(), nix::unistd::getegid());
    let mut spaces = CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS;
    spaces.set(CloneFlags::CLONE_NEWUSER, !uid.is_root());
    // `unshare` fails with EINVAL while the process has another thread, and the kernel still counts
    // a thread for a moment after it has been joined. So retry.
    let mut entered = Ok(());
    wait_until(Duration::from_secs(2), || {
        entered = unshare(spaces);
        Ok::<_, anyhow::Error>(entered != Err(Errno::EINVAL))
    })?;
    entered.context("cannot make a network namespace")?;
    for name in PROXY_VARIABLES {
        // SAFETY: the process has only one thread. The host's proxy is outside the seal.
        unsafe { std::env::remove_var(name) };
    }
    if !uid.is_root() {
        map_ids();
        map_own_ids(uid.as_raw(), gid.as_raw()).context("cannot set up a user namespace")?;
    }
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)
        .context("cannot make a mount namespace")?;
    for (path, text) in PRIVATE_FILES
        .into_iter()
        .filter(|(path, _)| Path::new(path).exists())
    {
        let mut file = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(0o644))
            .tempfile()?;
        file.write_all(text.as_bytes())?;
        file.as_file()
            .set_permissions(PermissionsExt::from_mode(0o644))?;
        mount(Some(file.path()), path, none, MsFlags::MS_BIND, none)
            .with_context(|| format!("cannot mount a private copy over {path}"))?;
        if path == RESOLV_CONF {
            let _ = PRIVATE_RESOLV_CONF.set(file.into_file());
        }
    }
    if Path::new(NSCD_DIR).is_dir() {
        mount(none, NSCD_DIR, Some("tmpfs"), MsFlags::MS_RDONLY, none)
            .with_context(|| format!("cannot hide {NSCD_DIR}"))?;
    }
    // Both ends of the veth pair stay inside the seal.
    let mut commands = format!(
        "link set lo up\nlink add {LAN_LINK} type veth peer name lan1\n\
         link set {LAN_LINK} up\nlink set lan1 up\n"
    );
    for address in LAN {
        commands += &add_lan_address(address.parse()?);
    }
    run_ip(&commands).context("cannot make the lab's network")?;
    ENTERED.store(true, Ordering::Relaxed);
    Ok(())
}

fn map_own_ids(uid: u32, gid: u32) -> std::io::Result<()> {
    if std::fs::read("/proc/self/uid_map")?.is_empty() {
        std::fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    }
    if std::fs::read("/proc/self/gid_map")?.is_empty() {
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    Ok(())
}

/// Replaces the text of the seal's own `resolv.conf`. This must not go by the path: if the host
/// replaces its file, Linux removes the seal's mount, and the path then names the host's real file.
pub(super) fn write_resolv_conf(text: &str) -> Result<()> {
    let file = PRIVATE_RESOLV_CONF
        .get()
        .context("the lab has no resolv.conf of its own")?;
    file.write_all_at(text.as_bytes(), 0)?;
    Ok(file.set_len(text.len() as u64)?)
}

/// Whether this process has made a seal of its own.
pub(super) fn was_entered() -> bool {
    ENTERED.load(Ordering::Relaxed)
}

/// Whether every link that is up ends inside this namespace, or at this process's far side.
pub fn is_sealed() -> bool {
    links_that_are_up().is_ok_and(|links| all_end_inside(&links, far_side::closed_link()))
}

fn all_end_inside(links: &[Value], link_to_far_side: Option<u64>) -> bool {
    let is_to_far_side = |link: &Value| link_to_far_side.is_some_and(|own| link["ifindex"] == own);
    let is_closed = |link| ends_inside(link) || is_to_far_side(link);
    !links.is_empty() && links.iter().all(is_closed)
}

pub(super) fn ends_inside(link: &Value) -> bool {
    let inner_pair = link["linkinfo"]["info_kind"] == "veth" && link.get("link_netnsid").is_none();
    // `ip` lists a link that is down as an empty object.
    link.get("ifname").is_none() || link["link_type"] == "loopback" || inner_pair
}

/// The links of the calling thread's network namespace.
pub(super) fn links_that_are_up() -> Result<Vec<Value>> {
    let list = ip()?.args(["-json", "-details", "link", "show", "up"]);
    Ok(serde_json::from_str(&list.run(TIMEOUT)?)?)
}

/// The address gets no route, so packets for the rest of its network go to the far side.
pub(super) fn add_lan_address(address: IpNet) -> String {
    let no_dad = if address.addr().is_ipv6() {
        "nodad"
    } else {
        ""
    };
    format!("address add {address} dev {LAN_LINK} noprefixroute {no_dad}\n")
}

/// Runs the commands of `ip -batch` in the calling thread's network namespace.
pub(super) fn run_ip(commands: &str) -> Result<()> {
    let mut ip = ip()?.args(["-batch", "-"]).input(commands);
    if !nix::unistd::geteuid().is_root() {
        // SAFETY: `keep_net_admin` only makes system calls and does not allocate, so it may run
        // between fork and exec.
        unsafe { ip.before_exec(keep_net_admin) };
    }
    ip.run(TIMEOUT)?;
    Ok(())
}

fn ip() -> Result<Cmd> {
    Ok(programs::command(crate::host::backend::packages::require(
        "ip",
    )?))
}

/// Makes `CAP_NET_ADMIN` ambient. `ip` needs it, and would otherwise lose it at exec.
fn keep_net_admin() -> std::io::Result<()> {
    let header: [u32; 2] = [0x2008_0522, 0];
    let wanted = 1 << CAP_NET_ADMIN;
    let sets: [u32; 6] = [wanted, wanted, wanted, 0, 0, 0];
    let (raise, capability) = (
        libc::PR_CAP_AMBIENT_RAISE as libc::c_ulong,
        libc::c_ulong::from(CAP_NET_ADMIN),
    );
    // SAFETY: version 3 of `capset` reads a header of two words and two sets of three words, which
    // `header` and `sets` provide. This `prctl` takes no pointer.
    unsafe {
        check(libc::syscall(
            libc::SYS_capset,
            header.as_ptr(),
            sets.as_ptr(),
        ))?;
        check(libc::prctl(
            libc::PR_CAP_AMBIENT,
            raise,
            capability,
            0 as libc::c_ulong,
            0 as libc::c_ulong,
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn one_link_that_leads_elsewhere_breaks_the_seal() {
        let lo = json!({"ifname": "lo", "link_type": "loopback"});
        let pair = json!({"ifname": "lan0", "link": "lan1", "linkinfo": {"info_kind": "veth"}});
        let veth = json!({"info_kind": "veth"});
        let outer = json!({"ifname": "eth0", "ifindex": 4, "link_netnsid": 0, "linkinfo": veth});
        let card = json!({"ifname": "eth0", "link_type": "ether"});
        assert!(super::all_end_inside(&[lo.clone(), pair, json!({})], None));
        assert!(!super::all_end_inside(&[lo.clone(), outer.clone()], None));
        assert!(super::all_end_inside(&[lo.clone(), outer.clone()], Some(4)));
        assert!(!super::all_end_inside(&[lo.clone(), outer], Some(5)));
        assert!(!super::all_end_inside(&[lo, card], None));
        assert!(!super::all_end_inside(&[], None));
    }
}
