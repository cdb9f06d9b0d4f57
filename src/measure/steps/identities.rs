//! Enrols the callers that a scenario names, and sends their requests to the broker.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::guest::container::identity::{Identity, SigningRequest};
use crate::host::broker::Admin;
use crate::measure::lab::Lab;
use crate::measure::probe::shared::{HttpOutcome, HttpsRequest, Source, Task};
use crate::measure::under_test::JailUnderTest;
use crate::protocol::{Bootstrap, CertReply, TicketReply};

pub struct Message<'a> {
    pub route: &'a str,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl<'a> Message<'a> {
    pub fn json(route: &'a str, body: &Value) -> Self {
        let headers = [
            ("content-type", "application/json"),
            ("accept", "application/json, text/event-stream"),
        ];
        Self {
            route,
            headers: headers
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
            body: body.to_string(),
        }
    }
}

/// Sends the message from a rootless container in the guest, over mTLS, as an agent would.
pub fn send(lab: &mut Lab, caller: Option<Identity>, message: Message) -> Result<HttpOutcome> {
    let (method, path) = message
        .route
        .split_once(' ')
        .context("a route is a method and a path")?;
    let request = HttpsRequest {
        url: broker_url(lab),
        ca: broker_ca(lab)?,
        identity: caller.map(|Identity { cert, key }| (cert, key)),
        method: method.to_owned(),
        path: path.to_owned(),
        headers: message.headers,
        body: message.body,
    };
    lab.client()?
        .run_task(Source::Container, Task::Https(request))
}

/// Returns the caller's certificate and key, or `None` for `nobody`. It enrols an agent that has no
/// certificate yet.
pub fn identity(lab: &mut Lab, name: &str) -> Result<Option<Identity>> {
    let ticket = match name {
        "nobody" => return Ok(None),
        "stranger" => return stranger_identity().map(Some),
        _ if lab.identities.contains_key(name) => return Ok(lab.identities.get(name).cloned()),
        "manager" => Admin::new(lab.config()).bootstrap()?,
        _ => bootstrap(lab, name)?.ticket,
    };
    let application = SigningRequest::new(name)?;
    let request = Message::json(
        "POST /enrol",
        &json!({"ticket": ticket, "csr": application.csr}),
    );
    let CertReply { cert } = parse_success(send(lab, None, request)?)
        .with_context(|| format!("cannot enrol the {name}"))?;
    lab.identities
        .insert(name.to_owned(), application.into_identity(cert));
    Ok(lab.identities.get(name).cloned())
}

/// Has the manager ask for a worker's ticket, and returns the worker's `bootstrap.json`.
pub fn bootstrap(lab: &mut Lab, worker: &str) -> Result<Bootstrap> {
    let manager = identity(lab, "manager")?;
    let reply = send(
        lab,
        manager,
        Message::json("POST /provision", &json!({"worker": worker})),
    )?;
    let TicketReply { ticket } =
        parse_success(reply).with_context(|| format!("cannot get a ticket for the {worker}"))?;
    Ok(Bootstrap {
        ticket,
        broker_ca: broker_ca(lab)?,
        broker_url: broker_url(lab),
        agent_cn: worker.to_owned(),
    })
}

/// The URL has an IP address and not a name, because the closed posture has no DNS.
fn broker_url(lab: &Lab) -> String {
    format!(
        "https://{}:{}",
        lab.policy().aliases.v4,
        lab.config().broker.jail_port
    )
}

fn broker_ca(lab: &Lab) -> Result<String> {
    std::fs::read_to_string(lab.config().state_dir().join("ca.crt"))
        .context("cannot read the broker's CA")
}

/// A certificate with the manager's name, signed by a CA that is not the broker's.
fn stranger_identity() -> Result<Identity> {
    let params_and_key = |name: &str| -> Result<_> {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name = rcgen::DistinguishedName::new();
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, name);
        Ok((
            params,
            rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
        ))
    };
    let (mut authority, authority_key) = params_and_key("Another CA")?;
    let (mut leaf, key) = params_and_key("manager")?;
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    leaf.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ClientAuth];
    let cert = leaf.signed_by(&key, &rcgen::Issuer::new(authority, authority_key))?;
    Ok(Identity {
        cert: cert.pem(),
        key: key.serialize_pem(),
    })
}

fn parse_success<T: DeserializeOwned>(outcome: HttpOutcome) -> Result<T> {
    match outcome {
        HttpOutcome::Reply {
            status: 200, body, ..
        } => serde_json::from_str(&body).context("the reply cannot be read"),
        HttpOutcome::Reply { status, body, .. } => {
            bail!("HTTP {status}: {}", crate::util::text::clip(&body, 200))
        }
        HttpOutcome::CertificateRefused(why)
        | HttpOutcome::ServerNotTrusted(why)
        | HttpOutcome::Unreachable(why) => bail!(why),
    }
}
