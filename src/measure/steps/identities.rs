//! Who calls the broker, and how a request gets there: from a rootless container, over mTLS.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::guest::container::identity::{Application, Identity};
use crate::host::broker::Admin;
use crate::measure::probe::shared::{HttpOutcome, Https, Source, Task};
use crate::measure::stage::Stage;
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

pub fn send(stage: &mut Stage, caller: Option<Identity>, message: Message) -> Result<HttpOutcome> {
    let (method, path) = message
        .route
        .split_once(' ')
        .context("a route is a method and a path")?;
    let request = Https {
        url: url(stage),
        ca: ca(stage)?,
        identity: caller.map(|Identity { cert, key }| (cert, key)),
        method: method.to_owned(),
        path: path.to_owned(),
        headers: message.headers,
        body: message.body,
    };
    stage.guest()?.task(Source::Container, Task::Https(request))
}

/// Enrols an agent at its first use.
pub fn identity(stage: &mut Stage, name: &str) -> Result<Option<Identity>> {
    let ticket = match name {
        "nobody" => return Ok(None),
        "stranger" => return stranger().map(Some),
        _ if stage.identities.contains_key(name) => return Ok(stage.identities.get(name).cloned()),
        "manager" => Admin::new(&stage.jail.config).bootstrap()?,
        _ => bootstrap(stage, name)?.ticket,
    };
    let application = Application::new(name)?;
    let request = Message::json(
        "POST /enrol",
        &json!({"ticket": ticket, "csr": application.csr}),
    );
    let CertReply { cert } =
        granted(send(stage, None, request)?).with_context(|| format!("cannot enrol the {name}"))?;
    stage
        .identities
        .insert(name.to_owned(), application.granted(cert));
    Ok(stage.identities.get(name).cloned())
}

pub fn bootstrap(stage: &mut Stage, worker: &str) -> Result<Bootstrap> {
    let manager = identity(stage, "manager")?;
    let reply = send(
        stage,
        manager,
        Message::json("POST /provision", &json!({"worker": worker})),
    )?;
    let TicketReply { ticket } =
        granted(reply).with_context(|| format!("cannot get a ticket for the {worker}"))?;
    Ok(Bootstrap {
        ticket,
        broker_ca: ca(stage)?,
        broker_url: url(stage),
        agent_cn: worker.to_owned(),
    })
}

/// By address, since the closed posture has no DNS.
fn url(stage: &Stage) -> String {
    format!(
        "https://{}:{}",
        stage.policy.aliases.v4, stage.jail.config.broker.jail_port
    )
}

fn ca(stage: &Stage) -> Result<String> {
    std::fs::read_to_string(stage.jail.config.state_dir().join("ca.crt"))
        .context("cannot read the broker's CA")
}

/// The manager's name, certified by a CA that is not the broker's.
fn stranger() -> Result<Identity> {
    let certified = |name: &str| -> Result<_> {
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
    let ((mut authority, authority_key), (mut leaf, key)) =
        (certified("Another CA")?, certified("manager")?);
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    leaf.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ClientAuth];
    let cert = leaf.signed_by(&key, &rcgen::Issuer::new(authority, authority_key))?;
    Ok(Identity {
        cert: cert.pem(),
        key: key.serialize_pem(),
    })
}

fn granted<T: DeserializeOwned>(outcome: HttpOutcome) -> Result<T> {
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
