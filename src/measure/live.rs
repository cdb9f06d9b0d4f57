//! The user's own running jail, as `lever verify` measures it.

use anyhow::Result;

use super::lab::Lab;
use super::limits::{self, Limit};
use super::probe::canaries::Canaries;
use super::probe::client::{LazyClient, ProbeClient};
use super::redact;
use super::under_test::{JailUnderTest, JailView};
use crate::config::LlmAuth;
use crate::host::instance::Jail;
use crate::host::network::host_firewall::HostLayer;
use crate::policy::{Endpoint, Policy, Rule};
use crate::util::progress;

/// A jail that can be probed and queried. It has no method that reconfigures or stops it.
pub struct LiveJail {
    client: LazyClient,
    jail: Jail,
    canaries: Canaries,
    policy: Policy,
    guest_kernel: String,
}

impl LiveJail {
    /// Reads the running jail's policy, and starts canaries on ports that the policy blocks.
    pub fn inspect(jail: Jail) -> Result<Self> {
        let check = jail.check()?;
        if check.stale_prefixes {
            progress::warn(
                "the host has changed networks since the rules were made; `lever apply` renews them",
            );
        }
        let policy = check.firewall.policy;
        Ok(Self {
            client: LazyClient::default(),
            jail,
            canaries: Canaries::reuse_or_start(&policy.ports)?,
            policy,
            guest_kernel: check.guest_kernel,
        })
    }
}

impl JailUnderTest for LiveJail {
    fn view(&self) -> JailView<'_> {
        JailView::new(&self.jail)
    }

    fn canaries(&self) -> &Canaries {
        &self.canaries
    }

    fn policy(&self) -> &Policy {
        &self.policy
    }

    fn guest_kernel(&self) -> &str {
        &self.guest_kernel
    }

    fn client(&mut self) -> Result<&mut ProbeClient> {
        self.client.get(|| ProbeClient::connect(&self.jail))
    }

    fn disconnect(&mut self) {
        self.client.disconnect();
    }

    fn guest_calls(&self) -> u64 {
        self.jail.guest_calls() + self.client.requests()
    }

    fn deciding_rule(&self, to: Endpoint) -> Option<Rule> {
        self.policy.decide(to)
    }

    fn limits(&self) -> Vec<Limit> {
        let mut limits = limits::declared_by(self.jail.config.backend);
        if self.jail.config.broker.llm_auth == LlmAuth::Subscription {
            limits.extend(limits::SUBSCRIPTION_MODE);
        }
        if matches!(self.jail.backend.host_firewall(), Ok(HostLayer::Missing)) {
            limits.extend(limits::FIRST_RELEASE);
        }
        limits
    }

    fn redact(&self, text: &str) -> String {
        redact::secrets(text, &[])
    }

    fn as_lab(&mut self) -> Option<&mut Lab> {
        None
    }
}
