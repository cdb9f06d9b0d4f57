//! Starting and stopping the instance's broker, which is `lever broker serve` in the background.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::config;
use crate::config::UncheckedConfig;
use crate::host::broker::{Admin, config_hash};
use crate::host::{broker, programs};
use crate::util::process::{Daemon, Error, STALL_LIMIT, wait_until};

/// The time between SIGTERM and SIGKILL.
pub const GRACE: Duration = Duration::from_secs(10);
/// The time that a killed broker's tools get to release their ports.
const PORT_WAIT: Duration = Duration::from_secs(3);

pub struct BrokerProcess<'a> {
    config: &'a UncheckedConfig,
    pub daemon: Daemon,
    dies_with_lever: bool,
}

impl<'a> BrokerProcess<'a> {
    pub fn new(config: &'a UncheckedConfig, dies_with_lever: bool) -> Self {
        Self {
            config,
            daemon: broker::process::daemon(&config.state_dir()),
            dies_with_lever,
        }
    }

    /// Whether the broker is running with this config, API key and proxy, and has a certificate
    /// for `names`.
    pub fn is_current(&self, names: &[String]) -> bool {
        self.daemon.is_running()
            && broker::process::was_started_with(self.config, names)
            && self.answers()
    }

    /// This also finds a broker that an earlier release runs in the foreground, which does not hold
    /// the daemon's lock.
    pub fn is_running(&self) -> bool {
        self.daemon.is_running() || broker::process::is_serving(&self.config.state_dir())
    }

    /// Whether a broker with this config is on the admin port.
    pub fn answers(&self) -> bool {
        Admin::new(self.config)
            .epoch()
            .is_ok_and(|reply| reply.config_hash == config_hash(self.config))
    }

    pub fn stop(&self, grace: Duration) -> Result<()> {
        self.daemon.stop(grace)?;
        ensure!(
            wait_until(PORT_WAIT, || Ok::<_, Error>(!self.is_running()))?,
            "a `lever broker serve` that was started by hand is still serving; end it with Ctrl-C"
        );
        Ok(())
    }

    /// Fails if another program has a port that the broker or one of its tools needs.
    pub fn require_free_ports(&self) -> Result<()> {
        let mut wanted = listeners(self.config);
        if self.is_running() {
            let held = config::applied_in(&self.config.root)?
                .map_or_else(|| wanted.clone(), |old| listeners(&old));
            wanted.retain(|(address, _)| held.iter().all(|(own, _)| own != address));
        }
        let taken = || {
            let fault = |(address, key): &(SocketAddr, String)| {
                let (port, error) = (address.port(), TcpListener::bind(address).err()?);
                Some(format!(
                    "cannot listen on port {port} ({error}); stop what uses it, or change {key}"
                ))
            };
            Vec::from_iter(wanted.iter().filter_map(fault))
        };
        ensure!(
            wait_until(PORT_WAIT, || Ok::<_, Error>(taken().is_empty()))?,
            "{}",
            taken().join("\n")
        );
        Ok(())
    }

    /// Starts or restarts the broker unless it is current. Returns whether it did.
    pub(super) fn ensure(&self, names: &[String]) -> Result<bool> {
        if self.is_current(names) {
            return Ok(false);
        }
        self.stop(GRACE)?;
        self.require_free_ports()?;
        let serve = programs::command(programs::current_exe()?)
            .args(["broker", "serve"])
            .arg(&self.config.path);
        let serve = serve.args(names.iter().flat_map(|name| ["--alias", name]));
        let serve = serve.pass_env(&[
            "HOME",
            "LIMA_HOME",
            "XDG_CACHE_HOME",
            "SSL_CERT_FILE",
            "SSL_CERT_DIR",
        ]);
        self.daemon.start(
            serve
                .pass_env(&broker::process::PROXY_VARIABLES)
                .dir(&self.config.root),
            self.dies_with_lever,
        )?;
        let ready = wait_until(STALL_LIMIT, || {
            ensure!(
                self.daemon.is_running(),
                "the broker did not start: {}",
                self.daemon.log_tail()
            );
            Ok(self.answers())
        })?;
        let port = self.config.broker.admin_port;
        ensure!(
            ready,
            "the broker does not answer on port {port}: {}",
            self.daemon.log_tail()
        );
        Ok(true)
    }
}

/// The addresses of the broker and of the tools that it runs, each with the config key that sets it.
fn listeners(config: &UncheckedConfig) -> Vec<(SocketAddr, String)> {
    let (broker, loopback) = (&config.broker, IpAddr::from(Ipv4Addr::LOCALHOST));
    let own = [
        (broker.jail_port, "broker.jail_port"),
        (broker.admin_port, "broker.admin_port"),
    ];
    let tools = broker
        .tools
        .iter()
        .filter(|tool| !tool.external)
        .map(|tool| {
            let address = SocketAddr::new(
                tool.backend.host.parse().unwrap_or(loopback),
                tool.backend.port.get(),
            );
            (address, format!("the backend of the tool {}", tool.name))
        });
    own.into_iter()
        .map(|(port, key)| ((loopback, port.get()).into(), key.to_owned()))
        .chain(tools)
        .collect()
}
