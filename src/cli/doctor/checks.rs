//! The checks that `lever doctor` runs. Each failure's message says how to fix it.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::config;
use crate::config::{BackendKind, Config};
use crate::host::backend::{Machine, State, image};
use crate::host::instance::Jail;
use crate::host::network::host_firewall::HostFirewallState;
use crate::host::{backend, instance};
use crate::report::history;
use crate::util::files;

const NEEDED_GIB: u64 = 4;
const STALE_AFTER_DAYS: i64 = 90;

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Lever works, but is slower or can measure less.
    Warn,
    Fail,
}

crate::util::text::display_as_serialized!(Status);

/// Checks the host, and also the instance that `path` names or that is in the current directory.
pub fn run_all(path: Option<&Path>) -> Vec<Check> {
    let config = (path.is_some() || Path::new(config::FILE_NAME).exists())
        .then(|| config::load_strictly(path));
    let valid = config.as_ref().and_then(|config| config.as_ref().ok());
    let kind = valid.map_or_else(config::default_backend, |config| config.backend);

    let version = backend::installed_version(kind);
    let notice = version
        .as_ref()
        .ok()
        .and_then(|version| history::upgrade_notice(&kind.to_string(), version));
    let is_usable = version.is_ok();
    let mut checks = vec![check(
        "backend",
        Status::Fail,
        version.map(|version| format!("{kind} {version}")),
    )];
    checks.extend(notice.map(|detail| Check {
        name: "upgrade",
        status: Status::Warn,
        detail,
    }));
    checks.push(check("guest-program", Status::Fail, guest_program(kind)));
    if is_usable && kind == BackendKind::Orbstack {
        checks.push(check(
            "port-forwarding",
            Status::Fail,
            port_forwarding(kind),
        ));
    }
    let git = crate::host::programs::require("git", "install it, to use `lever run`");
    let git = git.map(|path| path.display().to_string());
    checks.push(check("git-program", Status::Warn, git.map_err(Into::into)));
    checks.push(check(
        "disk-space",
        Status::Fail,
        crate::host::dirs::cache_dir().and_then(|cache| disk_space(&cache)),
    ));
    #[cfg(target_os = "linux")]
    if kind != BackendKind::Orbstack {
        checks.extend(linux_checks(valid));
    }
    match config {
        Some(Ok(config)) => checks.extend(instance_checks(config)),
        Some(Err(error)) => checks.push(check("config", Status::Fail, Err(error))),
        None => {}
    }
    checks
}

fn check(name: &'static str, on_error: Status, found: Result<String>) -> Check {
    match found {
        Ok(detail) => Check {
            name,
            status: Status::Ok,
            detail,
        },
        Err(error) => Check {
            name,
            status: on_error,
            detail: format!("{error:#}"),
        },
    }
}

fn guest_program(kind: BackendKind) -> Result<String> {
    let unbuilt = "not built yet; Lever builds it on first use, or run `lever image agent`";
    Ok(instance::agent_build::find(kind)?
        .map_or(unbuilt.to_owned(), |path| path.display().to_string()))
}

fn port_forwarding(kind: BackendKind) -> Result<String> {
    match backend::open(kind, Machine::placeholder())?.port_forwarding()? {
        Some(fix) => bail!(fix),
        None => Ok("off".to_owned()),
    }
}

#[cfg(target_os = "linux")]
fn linux_checks(config: Option<&Config>) -> Vec<Check> {
    let built = image::entry().ok().filter(|image| image.matches_manifest());
    let tools = image::require_tools().map(|()| "installed".to_owned());
    let rootless = tools.is_ok().then(|| match image::require_rootless() {
        Ok(()) => Ok("this user can build the image without sudo".to_owned()),
        Err(error) => {
            bail!("{error:#}\nUntil then, build the image with: lever image build --sudo")
        }
    });
    let needs_kvm = config.is_some_and(|config| config.resources.accel != config::Accel::Tcg);
    let mut checks = vec![
        check(
            "image-tools",
            if built.is_some() {
                Status::Warn
            } else {
                Status::Fail
            },
            tools,
        ),
        check("image", Status::Warn, image_age(built.as_ref())),
        check(
            "kvm",
            if needs_kvm {
                Status::Fail
            } else {
                Status::Warn
            },
            kvm(built.as_ref(), config),
        ),
        check("user-namespaces", Status::Warn, namespaces()),
        check("landlock", Status::Warn, landlock()),
    ];
    checks.extend(rootless.map(|found| check("image-user", Status::Warn, found)));
    checks
}

#[cfg(target_os = "linux")]
fn image_age(image: Option<&backend::cache::CacheEntry>) -> Result<String> {
    let Some(built) = image.and_then(|image| image.built_at()) else {
        bail!(
            "the guest image is missing or damaged; Lever builds it on first use, or run `lever image build`"
        );
    };
    let days = jiff::Timestamp::now().duration_since(built).as_hours() / 24;
    ensure!(
        days <= STALE_AFTER_DAYS,
        "the image is {days} days old; run `lever image build --force` to get Debian's updates"
    );
    Ok(format!("built on {}", built.strftime("%F")))
}

#[cfg(target_os = "linux")]
fn kvm(image: Option<&backend::cache::CacheEntry>, config: Option<&Config>) -> Result<String> {
    use anyhow::Context;
    let owner = config
        .and_then(|config| Machine::new(config, Default::default()).owner().ok())
        .unwrap_or_else(config::unprivileged_owner);
    let otherwise = "acceptance falls back to emulation, and an instance needs `accel: tcg`";
    match image {
        Some(image) => backend::try_kvm(&image.dir().join(image::KERNEL), owner)
            .map(|()| "a test kernel ran under KVM"),
        None => std::fs::File::options()
            .write(true)
            .open("/dev/kvm")
            .context("cannot open /dev/kvm; enable virtualization, and join the kvm group")
            .map(|_| "/dev/kvm opens; a full test needs the guest image, which is not built yet"),
    }
    .map(str::to_owned)
    .map_err(|error| anyhow::anyhow!("{error:#}\nWithout KVM, {otherwise}"))
}

#[cfg(target_os = "linux")]
fn namespaces() -> Result<String> {
    match crate::measure::lab::seal::test_in_child() {
        Ok(()) => Ok("runs can use a sealed network namespace".to_owned()),
        Err(error) => bail!("{error:#}\nUntil then, runs are not sealed"),
    }
}

#[cfg(target_os = "linux")]
fn landlock() -> Result<String> {
    match crate::host::confinement::landlock_version() {
        None => bail!(
            "this kernel has no Landlock, so on the qemu backend QEMU and the file server can open \
             your files; use Linux 5.19 or later, with `landlock` in its `lsm=` option"
        ),
        Some(1) => bail!(
            "this kernel's Landlock is too old to confine the qemu backend's file server to the \
             tree; use Linux 5.19 or later"
        ),
        Some(version) => Ok(format!(
            "version {version}; it keeps the qemu backend's processes from your files"
        )),
    }
}

fn disk_space(path: &Path) -> Result<String> {
    let free = files::free_mib(path)? >> 10;
    ensure!(
        free >= NEEDED_GIB,
        "{} has {free} GiB free, and a jail needs {NEEDED_GIB} GiB; free some space, or run `lever image prune`",
        path.display()
    );
    Ok(format!("{free} GiB free for {}", path.display()))
}

fn instance_checks(config: Config) -> Vec<Check> {
    let owner = Machine::new(&config, Default::default()).owner();
    let mut checks = vec![
        check(
            "config",
            Status::Fail,
            Ok(config.path.display().to_string()),
        ),
        check(
            "tree",
            Status::Fail,
            owner.map(|(uid, _)| format!("{}, owned by uid {uid}", config.tree.display())),
        ),
        check("instance-space", Status::Fail, disk_space(&config.root)),
    ];
    let git = crate::host::agents::git_warning(&config);
    checks.extend(git.map(|detail| Check {
        name: "git",
        status: Status::Warn,
        detail,
    }));
    match Jail::open(&config, Default::default()) {
        Ok(jail) => checks.extend([
            check("ports", Status::Fail, ports(&jail)),
            check("jail", Status::Fail, jail_state(&jail)),
        ]),
        Err(error) => checks.push(check("jail", Status::Fail, Err(error))),
    }
    checks
}

fn ports(jail: &Jail) -> Result<String> {
    jail.broker().require_free_ports()?;
    Ok(if jail.broker().daemon.is_running() {
        "in use by this instance's broker"
    } else {
        "free"
    }
    .to_owned())
}

fn jail_state(jail: &Jail) -> Result<String> {
    let state = jail.backend.state()?;
    if state != State::Running {
        return Ok(format!("{state}; `lever apply` starts it"));
    }
    let found = jail.check()?;
    ensure!(
        found.config_drift.is_empty(),
        "{}",
        found.config_drift.join("\n")
    );
    if let Some(drift) = found.firewall.drift.first() {
        bail!("the firewall has drifted: {drift}; run `lever apply`");
    }
    let host_firewall = jail.host_firewall_state()?;
    ensure!(
        host_firewall != HostFirewallState::Missing,
        "the network is {}",
        host_firewall.describe()
    );
    ensure!(
        !found.stale_prefixes,
        "the host has changed networks since the firewall rules were applied; run `lever apply`"
    );
    ensure!(
        jail.broker().daemon.is_running(),
        "the broker is not running; run `lever apply`"
    );
    Ok("running, with its firewall verified".to_owned())
}
