//! Starting and stopping the instance's egress proxy, and giving it rules.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};

use super::presets;
use super::proxy::COMMAND;
use super::proxy::settings::{IN_FORCE_FILE, ProxyRules, Settings};
use crate::config::UncheckedConfig;
use crate::host::broker::process::PROXY_VARIABLES;
use crate::host::programs;
use crate::policy::Posture;
use crate::policy::names::{Opening, Target};
use crate::util::process::{Daemon, Error, STALL_LIMIT, wait_until};

/// Below the ports that systems hand out by themselves, so that no other program gets the proxy's
/// port by chance while the proxy is down.
const PORTS: std::ops::Range<u16> = 10_000..20_000;
const PORT_ATTEMPTS: usize = 100;
const GRACE: Duration = Duration::from_secs(2);
/// A proxy that has not taken up new rules by then is replaced.
const RELOAD_LIMIT: Duration = Duration::from_secs(20);

pub struct ProxyProcess<'a> {
    config: &'a UncheckedConfig,
    state: PathBuf,
    daemon: Daemon,
    dies_with_lever: bool,
}

/// A closed jail has a proxy even with no list, to refuse at once and to log what it refused.
pub fn is_needed(config: &UncheckedConfig) -> bool {
    config.egress == Posture::Closed || !config.denied_names().is_empty()
}

/// The proxy's port, if the config needs a proxy and a bring-up has chosen the port.
pub fn port(config: &UncheckedConfig) -> Option<u16> {
    let settings = is_needed(config).then(|| Settings::read(&config.state_dir()))?;
    Some(settings.ok()??.port)
}

/// The rules that a config asks for, with its presets as they were last worked out.
pub fn rules_for(config: &UncheckedConfig) -> Result<ProxyRules> {
    let presets = presets::saved(config)?;
    let openings = config.allow_hosts.iter().flat_map(|entry| {
        let hosts = match &entry.target {
            Target::Preset(preset) => presets.hosts(*preset),
            Target::Hosts(hosts) => vec![hosts.clone()],
        };
        hosts.into_iter().map(|hosts| Opening {
            hosts,
            entry: entry.clone(),
        })
    });
    Ok(ProxyRules {
        openings: openings.collect(),
        denials: config.deny_hosts.clone(),
        closed_ports: closed_ports(config).collect(),
    })
}

fn closed_ports(config: &UncheckedConfig) -> impl Iterator<Item = u16> {
    let tools = config.broker.tools.iter().map(|tool| tool.backend.port);
    tools
        .chain([config.broker.admin_port])
        .map(|port| port.get())
}

impl<'a> ProxyProcess<'a> {
    pub fn new(config: &'a UncheckedConfig, dies_with_lever: bool) -> Self {
        Self {
            config,
            state: config.state_dir(),
            daemon: Daemon::new(&config.state_dir(), "egress-proxy"),
            dies_with_lever,
        }
    }

    /// The rules that the proxy enforces, or `None` if it is not running. Fails if they are unknown.
    pub fn live_rules(&self) -> Result<Option<ProxyRules>> {
        if !self.daemon.is_running() {
            return Ok(None);
        }
        let settings = self.saved().filter(|own| own.is_in_force(&self.state));
        let settings =
            settings.context("the egress proxy's rules are unknown; run `lever apply`")?;
        Ok(Some(settings.rules))
    }

    /// Makes the proxy match the config: starts it, gives it new rules, or stops it.
    pub fn ensure(&self) -> Result<()> {
        if !is_needed(self.config) {
            return self.stop();
        }
        let variable = |name: &str| Some((name.to_owned(), std::env::var(name).ok()?));
        let saved = self.saved();
        let settings = Settings {
            version: 1,
            port: saved.as_ref().map_or(0, |own| own.port),
            build: crate::host::broker::process::build_id(),
            rules: rules_for(self.config)?,
            variables: PROXY_VARIABLES.into_iter().filter_map(variable).collect(),
        };
        let is_usable = saved.is_some_and(|own| own.build == settings.build)
            && !self.is_reserved(settings.port);
        if is_usable && self.reload(&settings)? {
            return Ok(());
        }
        self.start(settings)
    }

    /// Gives the config's rules to a proxy that is running. If that fails, the proxy is stopped, so it
    /// never goes on with wider rules.
    pub fn enforce_if_running(&self) -> Result<()> {
        self.change_if_running(|_| rules_for(self.config))
    }

    /// Closes the ports of the config's tools in a proxy that is running, and leaves its lists alone.
    pub fn close_tool_ports(&self) -> Result<()> {
        self.change_if_running(|mut rules| {
            rules.closed_ports.extend(closed_ports(self.config));
            rules.closed_ports.sort_unstable();
            rules.closed_ports.dedup();
            Ok(rules)
        })
    }

    pub fn stop(&self) -> Result<()> {
        self.daemon.stop(GRACE)
    }

    fn change_if_running(
        &self,
        change: impl FnOnce(ProxyRules) -> Result<ProxyRules>,
    ) -> Result<()> {
        let Some(saved) = self.saved().filter(|_| self.daemon.is_running()) else {
            return self.stop();
        };
        let reloaded =
            change(saved.rules).and_then(|rules| self.reload(&Settings { rules, ..saved }));
        if !matches!(reloaded, Ok(true)) {
            self.stop()?;
        }
        reloaded
            .map(drop)
            .context("the egress proxy has been stopped")
    }

    /// A file that cannot be read is made again.
    fn saved(&self) -> Option<Settings> {
        Settings::read(&self.state).ok().flatten()
    }

    /// Returns whether a running proxy now has `settings`.
    fn reload(&self, settings: &Settings) -> Result<bool> {
        let Some(pid) = self.daemon.pid() else {
            return Ok(false);
        };
        if self.saved().as_ref() == Some(settings) && settings.is_in_force(&self.state) {
            return Ok(true);
        }
        self.save(settings)?;
        let _ = kill(pid, Signal::SIGHUP);
        let has_answered = || settings.is_in_force(&self.state) || !self.daemon.is_running();
        Ok(
            wait_until(RELOAD_LIMIT, || Ok::<_, Error>(has_answered()))?
                && self.daemon.is_running(),
        )
    }

    fn start(&self, mut settings: Settings) -> Result<()> {
        self.stop()?;
        let listener = self.listen(settings.port)?;
        settings.port = listener.local_addr()?.port();
        self.save(&settings)?;
        let mut serve = programs::command(programs::current_exe()?)
            .pass_env(&["SSL_CERT_FILE", "SSL_CERT_DIR"])
            .dir(Path::new("/"));
        let listener = serve.inherit(listener).to_string();
        let serve = serve.arg(COMMAND).arg(&self.state).arg(listener);
        self.daemon.start(serve, self.dies_with_lever)?;
        let is_ready = || {
            let log = || self.daemon.log_tail();
            ensure!(
                self.daemon.is_running(),
                "the egress proxy did not start: {}",
                log()
            );
            Ok(settings.is_in_force(&self.state))
        };
        ensure!(
            wait_until(STALL_LIMIT, is_ready)?,
            "the egress proxy does not answer"
        );
        Ok(())
    }

    fn save(&self, settings: &Settings) -> Result<()> {
        let _ = std::fs::remove_file(self.state.join(IN_FORCE_FILE));
        settings.write(&self.state)
    }

    /// Keeps the earlier port if it can, so that the firewalls need no change.
    fn listen(&self, earlier: u16) -> Result<TcpListener> {
        let random = (0..).map(|attempt: u32| {
            PORTS.start + (RandomState::new().hash_one(attempt) % PORTS.len() as u64) as u16
        });
        let ports = [earlier].into_iter().chain(random).take(PORT_ATTEMPTS);
        let mut ports = ports.filter(|port| PORTS.contains(port) && !self.is_reserved(*port));
        let listener = ports.find_map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok());
        listener
            .context("the egress proxy cannot listen on 127.0.0.1, on any port from 10000 to 19999")
    }

    fn is_reserved(&self, port: u16) -> bool {
        let (broker, allowed) = (&self.config.broker, &self.config.manager.allow_ports);
        let tools = broker.tools.iter().map(|tool| &tool.backend.port);
        let mut ports = tools
            .chain(allowed)
            .chain([&broker.jail_port, &broker.admin_port]);
        ports.any(|own| own.get() == port)
    }
}
