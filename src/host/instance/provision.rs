//! Setting a guest up once a boot, under a stamp. The stamp never stands in for the firewall.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};

use super::survey::Survey;
use super::{Jail, agent_build};
use crate::config::BackendKind;
use crate::host::instance::setup;
use crate::host::network::firewall;
use crate::util::files;

/// Installing packages in a stock guest, under emulation.
const LIMIT: Duration = Duration::from_secs(2400);

/// A guest call outlives a Lever that was killed, and may still be at work.
const TAKE_TURN: &str = "exec 9>/run/lever-provisioning.lock; flock 9";

pub struct Provisioning {
    agent: &'static Agent,
    scripts: String,
    version: String,
}

struct Agent {
    program: Vec<u8>,
    sha256: String,
}

impl Provisioning {
    pub fn new(jail: &Jail) -> Result<Self> {
        let (uid, gid) = jail.machine.owner()?;
        let agent = agent(jail.config.backend)?;
        let scripts = setup::provision() + &setup::run_user(uid, gid);
        let version =
            files::digest(format!("{scripts}{}", setup::install_agent(&agent.sha256)).as_bytes());
        Ok(Self {
            agent,
            scripts,
            version,
        })
    }

    pub fn is_done(&self, survey: &Survey) -> bool {
        survey.stamp == self.stamp(survey)
    }

    /// Returns a new survey, taken in the same call.
    pub fn run(&self, jail: &Jail, survey: &Survey) -> Result<Survey> {
        let (install, input) = match survey.agent == self.agent.sha256 {
            true => (String::new(), &[][..]),
            false => agent_installation(jail.config.backend)?,
        };
        let (profile, stamp) = (
            jail.backend.profile(),
            crate::util::text::shell_word(&self.stamp(survey)),
        );
        // Provisioning a stock guest closes its firewall.
        let pin = survey
            .aliases
            .map(|aliases| firewall::pin_alias(&profile, Some(aliases)));
        let attach = pin.unwrap_or_default() + &profile.attach;
        let script = format!(
            "set -e\n{TAKE_TURN}\numask 022\n{{\n{attach}\n{}\n}} </dev/null >&2\n{install}echo {stamp} >/run/lever-stamp\n{}",
            self.scripts,
            Survey::script(jail)
        );
        Survey::read(jail.call(&script, input.to_vec(), LIMIT)?)
            .context("cannot provision the guest")
    }

    fn stamp(&self, survey: &Survey) -> String {
        format!("{} {}", self.version, survey.boot)
    }
}

/// The root script that puts `lever-agent` in a guest, and its stdin.
pub fn agent_installation(backend: BackendKind) -> Result<(String, &'static [u8])> {
    agent(backend).map(|agent| (setup::install_agent(&agent.sha256), &agent.program[..]))
}

fn agent(backend: BackendKind) -> Result<&'static Agent> {
    static AGENT: OnceLock<Agent> = OnceLock::new();
    if let Some(agent) = AGENT.get() {
        return Ok(agent);
    }
    let path = agent_build::ensure(backend)?;
    let program =
        std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(AGENT.get_or_init(|| Agent {
        sha256: files::digest(&program),
        program,
    }))
}
