//! Starting the guest's resolver, and leading DNS queries and connections to it.
//!
//! Once started, the resolver runs until the guest stops. In an open jail it passes queries on, so a
//! change of posture needs no container to restart.

use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};

use super::run_user::RunUser;
use super::{COMMAND_LIMIT, command, firewall, read_or_empty};
use crate::guest::resolver::{DIR, READY, STATE_FILE, State};
use crate::policy::guest_tables::{self, STUB_RESOLVER, SYNTHETIC};
use crate::protocol::control::{AS_USER, ResolverSettings, ResolverState, RunNft, SetUpNames};
use crate::util::process::{Daemon, wait_until};

const RESOLV_CONF: &str = "/etc/resolv.conf";
const NSSWITCH_CONF: &str = "/etc/nsswitch.conf";
/// A copy of the `resolv.conf` that the guest had, if Lever has replaced that.
pub const REPLACED_RESOLV_CONF: &str = "/run/lever-resolver/replaced-resolv.conf";
const DIGEST_FILE: &str = "/run/lever-resolver/digest";
/// systemd-resolved passes on what it receives at this address.
const RESOLVED_PROXY: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 54);
/// Marks the routes that are Lever's.
const ROUTE_PROTOCOL: u8 = 76;

pub fn state() -> ResolverState {
    if !Path::new(STATE_FILE).exists() {
        ResolverState::NeverStarted
    } else if daemon().is_running() {
        ResolverState::Running(read_or_empty(DIGEST_FILE).into())
    } else {
        ResolverState::Dead
    }
}

pub fn was_started() -> bool {
    Path::new(STATE_FILE).exists()
}

pub fn set_up(request: SetUpNames) -> Result<()> {
    if request.count_drops {
        firewall::run_nft(RunNft(guest_tables::drops_table()))?;
    }
    let Some(settings) = request.resolver else {
        return Ok(());
    };
    fs::create_dir_all(DIR)?;
    fs::set_permissions(DIR, Permissions::from_mode(0o755))?;
    let did_finish = !read_or_empty(DIGEST_FILE).is_empty();
    fs::write(DIGEST_FILE, "")?;
    let earlier = fs::read(STATE_FILE).unwrap_or_default();
    let earlier = serde_json::from_slice::<State>(&earlier).ok();
    let earlier = earlier
        .as_ref()
        .filter(|_| did_finish)
        .map(|state| &state.settings);
    let digest = settings.digest();
    let state = State {
        settings,
        upstream: upstream()?,
    };
    write_readable(STATE_FILE, &serde_json::to_vec(&state)?)?;

    let settings = &state.settings;
    if earlier.is_none_or(|own| own.build != settings.build) || !daemon().is_running() {
        start()?;
    }
    let is_current = |own: &ResolverSettings| own.addresses == settings.addresses;
    if !request.has_names_table || !earlier.is_some_and(is_current) {
        redirect(&settings.addresses)?;
    }
    use_stub_resolver()?;
    Ok(fs::write(DIGEST_FILE, digest)?)
}

fn daemon() -> Daemon {
    Daemon::new(Path::new(DIR), "resolver")
}

fn start() -> Result<()> {
    let daemon = daemon();
    daemon.stop(Duration::ZERO)?;
    let program = std::env::current_exe()?;
    let resolver = command(&program.to_string_lossy()).arg("resolver");
    daemon.start(resolver.dir(Path::new("/")), false)?;
    let is_ready = || {
        let (is_running, log) = (daemon.is_running(), daemon.log_tail());
        ensure!(is_running, "the resolver did not start: {log}");
        Ok(log.ends_with(READY))
    };
    ensure!(
        wait_until(COMMAND_LIMIT, is_ready)?,
        "the resolver does not answer"
    );
    Ok(())
}

/// The filter sees the link that a packet had before its redirection. So these routes put the packets
/// on loopback from the start.
fn redirect(addresses: &[Ipv4Addr]) -> Result<()> {
    let listed = addresses.iter().map(Ipv4Addr::to_string);
    let route = |to| format!("route replace {to} dev lo src 127.0.0.1 proto {ROUTE_PROTOCOL}\n");
    let routes = String::from_iter(listed.chain([SYNTHETIC.to_string()]).map(route));
    command("ip")
        .args(["-batch", "-"])
        .input(format!("route flush proto {ROUTE_PROTOCOL}\n{routes}"))
        .run(COMMAND_LIMIT)?;
    firewall::run_nft(RunNft(guest_tables::names_table(addresses)))
}

fn upstream() -> Result<SocketAddr> {
    let original = [REPLACED_RESOLV_CONF, RESOLV_CONF].into_iter();
    let server = original.filter_map(first_name_server).next();
    let server = server.with_context(|| format!("{RESOLV_CONF} names no IPv4 name server"))?;
    Ok((
        if server == STUB_RESOLVER {
            RESOLVED_PROXY
        } else {
            server
        },
        53,
    )
        .into())
}

fn first_name_server(path: &str) -> Option<Ipv4Addr> {
    let server = |line: &str| line.strip_prefix("nameserver")?.trim().parse().ok();
    read_or_empty(path).lines().find_map(server)
}

/// Lever's own image needs neither change. A stock guest may have no systemd-resolved, or may ask it
/// through a socket and not by DNS.
fn use_stub_resolver() -> Result<()> {
    if first_name_server(RESOLV_CONF) != Some(STUB_RESOLVER) {
        fs::copy(RESOLV_CONF, REPLACED_RESOLV_CONF)?;
        let own = write_own(RESOLV_CONF, &format!("nameserver {STUB_RESOLVER}\n"))?;
        mount_over_for_podman(&own, RESOLV_CONF)?;
        mount_over(&own, RESOLV_CONF)?;
    }
    let switch = read_or_empty(NSSWITCH_CONF);
    let by_dns = switch.replace(" resolve [!UNAVAIL=return]", "");
    if by_dns != switch {
        mount_over(&write_own(NSSWITCH_CONF, &by_dns)?, NSSWITCH_CONF)?;
    }
    Ok(())
}

/// Writes Lever's version of a file in `/etc`, and returns where it is.
fn write_own(path: &str, text: &str) -> Result<String> {
    let own = path.replace("/etc", DIR);
    write_readable(&own, text.as_bytes())?;
    Ok(own)
}

/// Replaces a file until the guest restarts.
fn mount_over(own: &str, path: &str) -> Result<()> {
    let none = None::<&str>;
    mount(Some(own), path, none, MsFlags::MS_BIND, none)
        .with_context(|| format!("cannot mount a copy over {path}"))
}

/// pasta reads `resolv.conf` in podman's mount namespace. Where the guest is itself a container, the
/// guest's mounts do not reach that namespace once it exists. The run user owns the namespace, so root
/// must not enter it.
fn mount_over_for_podman(own: &str, path: &str) -> Result<()> {
    if RunUser::find()?.is_some_and(|user| user.has_podman_namespace()) {
        command(AS_USER)
            .args(["podman", "unshare", "mount", "--bind", own, path])
            .dir(Path::new("/"))
            .run(COMMAND_LIMIT)?;
    }
    Ok(())
}

fn write_readable(path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
    let new = path.as_ref().with_extension("new");
    fs::write(&new, bytes)?;
    fs::set_permissions(&new, Permissions::from_mode(0o644))?;
    Ok(fs::rename(new, path)?)
}
