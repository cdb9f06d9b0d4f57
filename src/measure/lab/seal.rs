//! The seal: a network namespace with no link to the outside, for this process and its children.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;

use crate::host::programs;
use crate::util::process::{Cmd, STALL_LIMIT, check, wait_until};

const TIMEOUT: Duration = STALL_LIMIT;
const CAP_NET_ADMIN: u32 = 12;

/// Commands for `ip -batch` that simulate the host's LAN, with a private and a public network in
/// each family. The public networks are documentation ranges. Both ends of the veth pair stay
/// inside the seal.
const LAN: &str = "link set lo up
link add lan0 type veth peer name lan1
link set lan0 up
link set lan1 up
address add 192.168.77.1/24 dev lan0
address add 203.0.113.1/25 dev lan0
address add 2001:db8:77::1/64 dev lan0 nodad
address add fd77::1/64 dev lan0 nodad
";

/// Files that are replaced inside the seal. The host's `nsswitch.conf` could send a DNS lookup to a
/// daemon outside the seal.
const PRIVATE_FILES: [(&str, &str); 2] = [
    ("/etc/resolv.conf", "nameserver 127.0.0.1\n"),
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
    if !uid.is_root() {
        let maps = [
            ("setgroups", "deny".to_owned()),
            ("uid_map", format!("{uid} {uid} 1")),
            ("gid_map", format!("{gid} {gid} 1")),
        ];
        for (name, text) in maps {
            std::fs::write(format!("/proc/self/{name}"), text)
                .context("cannot set up a user namespace")?;
        }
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
    }
    let mut ip = ip()?.args(["-batch", "-"]).input(LAN);
    if !uid.is_root() {
        // SAFETY: `keep_net_admin` only makes system calls and does not allocate, so it may run
        // between fork and exec.
        unsafe { ip.before_exec(keep_net_admin) };
    }
    ip.run(TIMEOUT)
        .map(drop)
        .context("cannot make the lab's network")
}

/// Whether every link that is up ends inside this namespace.
pub fn is_sealed() -> bool {
    let listed = ip().and_then(|ip| {
        Ok(ip
            .args(["-json", "-details", "link", "show", "up"])
            .run(TIMEOUT)?)
    });
    listed.is_ok_and(|json| {
        serde_json::from_str::<Vec<Value>>(&json).is_ok_and(|links| all_end_inside(&links))
    })
}

fn all_end_inside(links: &[Value]) -> bool {
    let ends_inside = |link: &Value| {
        let inner_pair =
            link["linkinfo"]["info_kind"] == "veth" && link.get("link_netnsid").is_none();
        // `ip` lists a link that is down as an empty object.
        link.get("ifname").is_none() || link["link_type"] == "loopback" || inner_pair
    };
    !links.is_empty() && links.iter().all(ends_inside)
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
        let outer = json!({"ifname": "eth0", "link_netnsid": 0, "linkinfo": {"info_kind": "veth"}});
        let card = json!({"ifname": "eth0", "link_type": "ether"});
        assert!(super::all_end_inside(&[lo.clone(), pair, json!({})]));
        assert!(!super::all_end_inside(&[lo.clone(), outer]));
        assert!(!super::all_end_inside(&[lo, card]));
        assert!(!super::all_end_inside(&[]));
    }
}
