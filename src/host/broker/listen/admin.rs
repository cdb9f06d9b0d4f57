//! The admin port, which serves `lever` commands and first-party tools on the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, watch};

use super::request::{expect_method, read_json_body};
use crate::config;
use crate::host::broker::audit::AuditEntry;
use crate::host::broker::auth::rules::AccessRules;
use crate::host::broker::tools::supervisor::Supervisor;
use crate::host::broker::{Broker, limits, lock, mail, process};
use crate::protocol::agents::OPERATOR;
use crate::protocol::http::Body;
use crate::protocol::{
    AgentRequest, EpochReply, Reason, Refusal, RegisterReply, Registration, http, quoted,
};
use crate::util::crypto;

const IDLE: Duration = Duration::from_secs(30);

pub struct AdminPort {
    broker: Arc<Broker>,
    pub supervisor: Supervisor,
    token_digest: String,
    ready: watch::Sender<bool>,
    bootstrapped: AtomicBool,
    reloading: Mutex<()>,
}

impl AdminPort {
    pub fn new(broker: Arc<Broker>, supervisor: Supervisor, token: &str) -> Arc<Self> {
        Arc::new(Self {
            broker,
            supervisor,
            token_digest: crypto::digest(token.as_bytes()),
            ready: watch::Sender::new(false),
            bootstrapped: AtomicBool::new(false),
            reloading: Mutex::default(),
        })
    }

    /// Starts answering every route. Until then, requests wait, except a tool's `/register` and the
    /// routes that remove access: `/revoke` and `/bump-epoch`.
    pub fn set_ready(&self) {
        self.ready.send_replace(true);
    }

    pub async fn listen(self: Arc<Self>, listener: TcpListener) {
        loop {
            let stream = TokioIo::new(http::accept(&listener).await);
            let port = self.clone();
            // Run each request in its own task, so that a client that disconnects cannot cancel a
            // change halfway.
            let service = service_fn(move |request| tokio::spawn(port.clone().answer(request)));
            let mut server = http1::Builder::new();
            server
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE)
                .max_buf_size(limits::HEAD);
            tokio::spawn(server.serve_connection(stream, service));
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let path = request.uri().path();
        if !["/register", "/revoke", "/bump-epoch"].contains(&path) {
            let _ = self.ready.subscribe().wait_for(|ready| *ready).await;
        }
        // Tools and `lever status` poll this route, so it is not audited.
        if path == "/epoch" && request.method() == Method::GET {
            return http::json(&EpochReply {
                epoch: self.broker.ledger.epoch(),
                version: env!("CARGO_PKG_VERSION").to_owned(),
                config_hash: self.broker.rules().hash.clone(),
            });
        }
        let mut pending = self.broker.audit.begin(path, None);
        let outcome = self.route(request, &mut pending.entry).await;
        pending.finish(outcome)
    }

    async fn route(
        &self,
        request: Request<Incoming>,
        entry: &mut AuditEntry,
    ) -> Result<Response<Body>, Refusal> {
        let broker = &self.broker;
        match request.uri().path() {
            "/epoch" => expect_method(&request, Method::GET)?,
            "/register" => {
                let registration: Registration = read_json_body(request).await?;
                entry.tool = Some(registration.name.clone());
                self.supervisor.register(&registration)?;
                let public_key = broker.signer.public_hex();
                return Ok(http::json(&RegisterReply {
                    public_key,
                    epoch: broker.ledger.epoch(),
                }));
            }
            "/bootstrap" => {
                self.authorise(&request)?;
                let config = &broker.rules().config;
                let manager = &config.manager.agent.name;
                entry.subject = Some(manager.to_string());
                broker.ledger.refuse_revoked(manager)?;
                if self.bootstrapped.swap(true, Ordering::SeqCst) {
                    return Err(Reason::AlreadyBootstrapped.because(
                        "the manager's ticket has been issued; restart the broker for another",
                    ));
                }
                return Ok(http::json(&broker.tickets.issue(
                    manager,
                    None,
                    config.broker.ticket_ttl,
                )));
            }
            "/ticket" => {
                self.authorise(&request)?;
                let AgentRequest { agent } = read_json_body(request).await?;
                entry.subject = Some(agent.clone());
                let rules = broker.rules();
                rules.agent(&agent)?;
                broker.ledger.refuse_revoked(&agent)?;
                return Ok(http::json(&broker.tickets.issue(
                    &agent,
                    None,
                    rules.config.broker.ticket_ttl,
                )));
            }
            "/msg/send" => {
                self.authorise(&request)?;
                return mail::send(broker, OPERATOR, read_json_body(request).await?, entry).await;
            }
            "/msg/list" => {
                self.authorise(&request)?;
                let AgentRequest { agent } = read_json_body(request).await?;
                entry.subject = Some(agent.clone());
                return mail::list_for_operator(broker, &agent).await;
            }
            "/revoke" => {
                self.authorise(&request)?;
                let AgentRequest { agent } = read_json_body(request).await?;
                entry.subject = Some(agent.clone());
                self.revoke(&agent)?;
            }
            "/bump-epoch" => {
                self.authorise(&request)?;
                broker.ledger.bump_epoch();
                self.save()?;
            }
            "/reload" => {
                self.authorise(&request)?;
                self.reload().await?;
            }
            path => {
                return Err(Reason::UnknownRoute
                    .because(format!("the admin port has no route {}", quoted(path))));
            }
        }
        Ok(http::empty(StatusCode::OK))
    }

    fn authorise(&self, request: &Request<Incoming>) -> Result<(), Refusal> {
        // Compare digests, so that the time taken reveals nothing about the token.
        let given = http::bearer(request.headers()).map(|token| crypto::digest(token.as_bytes()));
        if given.as_ref() != Some(&self.token_digest) {
            return Err(Reason::BadAdminToken.because(
                "send this instance's .lever-state/admin.token as Authorization: Bearer; \
                 if you did, another instance's broker has this port",
            ));
        }
        expect_method(request, Method::POST)
    }

    fn revoke(&self, agent: &str) -> Result<(), Refusal> {
        self.broker
            .ledger
            .revoke(&self.broker.rules().config, agent)?;
        self.broker.connections.close_in_flight_for(agent);
        self.save()
    }

    fn save(&self) -> Result<(), Refusal> {
        self.broker.ledger.save().map_err(|error| {
            Reason::NotSaved.because(format!(
                "it holds while this broker runs, and is saved as soon as that works: {error:#}"
            ))
        })
    }

    async fn reload(&self) -> Result<(), Refusal> {
        let _one_at_a_time = self.reloading.lock().await;
        let old = self.broker.rules();
        let new = config::load(Some(&old.config.path))
            .and_then(AccessRules::new)
            .map_err(|error| {
                Reason::BadConfig.because(format!("nothing was changed: {error:#}"))
            })?;
        let ports = |rules: &AccessRules| {
            (
                rules.config.broker.jail_port,
                rules.config.broker.admin_port,
            )
        };
        if ports(&new) != ports(&old) {
            return Err(Reason::BadConfig
                .because("the broker's ports cannot be reloaded; run `lever apply`"));
        }
        // Apply the new grants before restarting tools, so that a tool that fails to start cannot
        // keep the old, wider grants in force.
        let new = Arc::new(new);
        *lock(&self.broker.rules) = new.clone();
        for gone in old.agents().filter(|agent| new.agent(&agent.name).is_err()) {
            self.broker.connections.close_in_flight_for(&gone.name);
        }
        let saved = process::save_start_info(&new.config, &self.broker.aliases);
        let tools = self.supervisor.apply(&new.config).await;
        saved.map_err(|error| {
            Reason::NotSaved.because(format!(
                "the new grants are in force, but the manager would still start workers \
                 with their old directories and images; reload again after you fix this: {error:#}"
            ))
        })?;
        tools.map_err(|error| {
            Reason::ToolUnavailable.because(format!("the new config is in force, but {error:#}"))
        })
    }
}
