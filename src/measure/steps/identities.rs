//! Enrols the callers that a scenario names, and sends their requests to the broker.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::guest::container::identity::{Identity, SigningRequest};
use crate::host::broker::Admin;
use crate::measure::lab::Lab;
use crate::measure::probe::shared::{HttpOutcome, HttpsRequest, Source, Task};
use crate::measure::under_test::JailUnderTest;
use crate::protocol::admin::AdminRequest;
use crate::protocol::{Bootstrap, CertReply, TicketReply};
use crate::util::{block_on, crypto};

const ADMIN_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Message<'a> {
    pub route: &'a str,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl<'a> Message<'a> {
    fn method_and_path(&self) -> Result<(&'a str, &'a str)> {
        let parts = self.route.split_once(' ');
        parts.context("a route is a method and a path")
    }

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
    let (method, path) = message.method_and_path()?;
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

/// Sends the message from the host to the admin port. The message's headers are left out.
pub fn send_to_admin_port(
    lab: &mut Lab,
    token: Option<&str>,
    message: Message,
) -> Result<HttpOutcome> {
    let (method, path) = message.method_and_path()?;
    let request = AdminRequest {
        method: method
            .parse()
            .with_context(|| format!("`{method}` is not an HTTP method"))?,
        path,
        token,
        body: message.body,
    };
    let address = (Ipv4Addr::LOCALHOST, lab.config().broker.admin_port.get()).into();
    lab.note_broker_changed();
    let reply = block_on(async { Ok(request.send(address, ADMIN_TIMEOUT).await?) })
        .context("the admin port did not answer")?;
    Ok(HttpOutcome::Reply {
        status: reply.status,
        headers: Vec::new(),
        body: String::from_utf8_lossy(&reply.body).into_owned(),
    })
}

/// Returns the token that the caller shows to the admin port, or `None` for `nobody`.
pub fn admin_token(lab: &Lab, name: &str) -> Result<Option<String>> {
    Ok(match name {
        "nobody" => None,
        "stranger" => Some(crypto::random_hex::<32>()),
        "operator" => {
            let token = std::fs::read_to_string(lab.config().state_dir().join("admin.token"));
            Some(
                token
                    .context("cannot read the admin token")?
                    .trim()
                    .to_owned(),
            )
        }
        _ => bail!("`{name}` cannot call the admin port; use operator, nobody or stranger"),
    })
}

/// Returns the caller's certificate and key, or `None` for `nobody`. It enrols an agent that has no
/// certificate yet.
pub fn identity(lab: &mut Lab, name: &str) -> Result<Option<Identity>> {
    let ticket = match name {
        "nobody" => return Ok(None),
        "stranger" => return stranger_identity().map(Some),
        _ if lab.identities.contains_key(name) => return Ok(lab.identities.get(name).cloned()),
        // `/bootstrap` works once for each broker process, so it is left for scenarios to use.
        "manager" => Admin::new(lab.config()).ticket(name)?,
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
