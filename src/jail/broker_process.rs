//! The instance's broker, as a background `lever broker serve`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::broker::{Admin, config_hash};
use crate::config::Config;
use crate::process::{Cmd, Daemon, wait_until};
use crate::store;

pub const GRACE: Duration = Duration::from_secs(10);

pub struct BrokerProcess<'a> {
    config: &'a Config,
    pub daemon: Daemon,
    dies_with_lever: bool,
}

/// The names in the running broker's certificate.
#[derive(Serialize, Deserialize)]
struct Started {
    version: u32,
    names: Vec<String>,
}

impl<'a> BrokerProcess<'a> {
    pub fn new(config: &'a Config, dies_with_lever: bool) -> Self {
        Self { config, daemon: Daemon::new(&config.state_dir(), "broker-process"), dies_with_lever }
    }

    /// Whether it is running with this config, under these names.
    pub fn is_current(&self, names: &[String]) -> bool {
        let started = store::read_versioned::<Started>(&self.record(), 1).ok().flatten();
        self.daemon.is_running() && started.is_some_and(|started| started.names == names) && self.answers()
    }

    /// Whether a broker with this config is on the admin port.
    pub fn answers(&self) -> bool {
        Admin::new(self.config).epoch().is_ok_and(|reply| reply.config_hash == config_hash(self.config))
    }

    /// Returns whether it had to be started.
    pub fn ensure(&self, names: &[String]) -> Result<bool> {
        if self.is_current(names) {
            return Ok(false);
        }
        self.daemon.stop(GRACE)?;
        let port = self.config.broker.admin_port;
        ensure!(
            Admin::new(self.config).epoch().is_err(),
            "a broker that Lever did not start answers on port {port}; stop it, or give this instance \
             another broker.jail_port and broker.admin_port"
        );
        let started = Started { version: 1, names: names.to_vec() };
        store::write_synced(&self.record(), &serde_json::to_vec(&started)?)?;
        let serve = Cmd::new(std::env::current_exe()?).args(["broker", "serve"]).arg(&self.config.path);
        let serve = serve.args(names.iter().flat_map(|name| ["--alias", name]));
        let serve = serve
            .pass_env(&["HOME", "LIMA_HOME", "XDG_CACHE_HOME", "SSL_CERT_FILE", "SSL_CERT_DIR"])
            .dir(&self.config.root);
        self.daemon.start(serve, self.dies_with_lever)?;
        let ready = wait_until(Duration::from_secs(90), || match self.daemon.is_running() {
            true => Ok(self.answers()),
            false => bail!("the broker did not start: {}", self.daemon.last_words()),
        })?;
        ensure!(ready, "the broker does not answer on port {port}: {}", self.daemon.last_words());
        Ok(true)
    }

    fn record(&self) -> PathBuf {
        self.config.state_dir().join("broker-process.json")
    }
}
