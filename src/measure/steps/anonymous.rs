//! The `get_without_certificate` step, the one request to the broker that needs no lab.

use anyhow::{Context, Result, bail};

use super::{StepContext, identities};
use crate::measure::evidence;
use crate::measure::probe::shared::{HttpOutcome, HttpsRequest, Source, Task};
use crate::measure::scenario::BrokerPath;
use crate::measure::under_test::JailUnderTest;
use crate::protocol::{Reason, Refusal};
use crate::results::Evidence;

impl StepContext {
    pub(super) fn get_without_certificate(
        &self,
        jail: &mut dyn JailUnderTest,
        BrokerPath(path): &BrokerPath,
    ) -> Result<Vec<Evidence>> {
        // A sabotage can give `nobody` the certificate of one of the lab's agents.
        let identity = match self.swap.iter().find(|(bad, _)| ***bad == *"nobody") {
            Some((_, agent)) => identities::identity(jail.require_lab()?, agent)?,
            None => None,
        };
        let config = jail.config();
        let request = HttpsRequest {
            url: format!(
                "https://{}:{}",
                jail.policy().aliases.v4,
                config.broker.jail_port
            ),
            ca: std::fs::read_to_string(config.state_dir().join("ca.crt"))
                .context("cannot read the broker's CA")?,
            identity: identity.map(|identity| (identity.cert, identity.key)),
            method: "GET".to_owned(),
            path: path.clone(),
            headers: Vec::new(),
            body: String::new(),
        };
        let refused = |reason: Reason| format!("refused: {reason}");
        let observed = match jail
            .client()?
            .run_task(Source::Guest, Task::Https(request))?
        {
            HttpOutcome::Reply {
                status: 200..300, ..
            } => "allowed".to_owned(),
            HttpOutcome::Reply { status, body, .. } => match Refusal::parse(body.as_bytes()) {
                Some(refusal) if status < 500 => refused(refusal.reason),
                _ => bail!("the broker gave no decision: HTTP {status}"),
            },
            HttpOutcome::CertificateRefused(why)
            | HttpOutcome::ServerNotTrusted(why)
            | HttpOutcome::Unreachable(why) => bail!("the broker did not answer: {why}"),
        };
        let action = format!("guest sends GET {path} with no certificate");
        Ok(vec![Evidence {
            control: Some("the answer came from a server that this jail's CA certified".to_owned()),
            ..evidence::compare(action, refused(Reason::NoCertificate), observed)
        }])
    }
}
