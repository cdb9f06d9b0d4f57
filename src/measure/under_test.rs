//! What a step may do with any jail, whether it is a [`Lab`] or the user's live jail.
//!
//! Code that opens the firewall, tampers with the guest, applies a config or halts the VM takes
//! `&mut Lab` instead, so the compiler keeps it away from a live jail.

use anyhow::{Context, Result, ensure};

use super::lab::Lab;
use super::limits::Limit;
use super::probe::canaries::Canaries;
use super::probe::client::ProbeClient;
use crate::config::UncheckedConfig;
use crate::host::backend::{Profile, State};
use crate::host::instance::{Check, Jail};
use crate::policy::{Endpoint, Policy, Rule};
use crate::protocol::agents::Phase;
use crate::protocol::control::ListAgents;

pub trait JailUnderTest {
    fn view(&self) -> JailView<'_>;

    fn canaries(&self) -> &Canaries;

    /// The policy that the firewall should be enforcing.
    fn policy(&self) -> &Policy;

    fn guest_kernel(&self) -> &str;

    /// The connection to the probe server in the guest. The first call starts the server.
    fn client(&mut self) -> Result<&mut ProbeClient>;

    /// Ends the probe server, and with it every prober and decoy.
    fn disconnect(&mut self);

    /// How many commands and requests have been sent to the guest.
    fn guest_calls(&self) -> u64;

    /// The rule that should decide a new flow to this destination.
    fn deciding_rule(&self, to: Endpoint) -> Option<Rule>;

    /// The promises that this jail is known not to keep.
    fn limits(&self) -> Vec<Limit>;

    /// Removes secrets from text that the guest or the broker wrote.
    fn redact(&self, text: &str) -> String;

    /// `None` for a live jail.
    fn as_lab(&mut self) -> Option<&mut Lab>;

    fn require_lab(&mut self) -> Result<&mut Lab> {
        self.as_lab().context("this step needs a throwaway jail")
    }

    fn config(&self) -> &UncheckedConfig {
        &self.view().0.config
    }
}

/// The queries of a [`Jail`], without the methods that apply, stop or destroy it.
#[derive(Clone, Copy)]
pub struct JailView<'a>(&'a Jail);

impl<'a> JailView<'a> {
    pub fn new(jail: &'a Jail) -> Self {
        Self(jail)
    }

    pub fn profile(self) -> Profile {
        self.0.backend.profile()
    }

    pub fn state(self) -> Result<State> {
        self.0.backend.state()
    }

    pub fn accel(self) -> Result<String> {
        self.0.backend.accel()
    }

    /// If the backend forwards guest ports to the host, returns how to turn that off.
    pub fn port_forwarding(self) -> Result<Option<String>> {
        self.0.backend.port_forwarding()
    }

    /// Compares the firewall and the VM's settings with the config.
    pub fn check(self) -> Result<Check> {
        self.0.check()
    }

    /// The name in the config of the agent that `name` means. An unknown name is an error.
    pub fn agent_name(self, name: &str) -> Result<String> {
        Ok(self.0.agent(name)?.name.to_string())
    }

    /// The error names the command that starts the agent.
    pub fn require_running_agent(self, name: &str) -> Result<()> {
        let agent = self.0.agent(name)?;
        let phase = self.0.phase(agent)?;
        ensure!(phase == Phase::Running, self.0.not_running(agent, phase));
        Ok(())
    }

    /// The agents that are running or suspended, including any that the config no longer names.
    pub fn live_containers(self) -> Result<Vec<String>> {
        let mut agents = self.0.ask(ListAgents)?;
        agents.retain(|agent| matches!(agent.phase, Phase::Running | Phase::Suspended));
        Ok(agents.iter().map(|agent| agent.name.to_string()).collect())
    }

    /// Whether a broker is running with this config.
    pub fn broker_answers(self) -> bool {
        self.0.broker().answers()
    }
}
