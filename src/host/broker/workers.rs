//! The `/worker/...` routes, through which the manager starts and stops declared workers.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::{Request, Response};
use tokio::sync::Mutex;

use super::audit::AuditEntry;
use super::auth::caller::Caller;
use super::listen::request::read_json_body;
use crate::protocol::agents::{Phase, WorkerList, WorkerOrder, WorkerReply, WorkerRequest};
use crate::protocol::http::Body;
use crate::protocol::{Reason, Refusal, http};

/// Starts and stops workers for the broker. Every method blocks.
pub trait Dispatch: Send + Sync {
    fn order(&self, worker: &str, order: WorkerOrder) -> Result<Phase, Refusal>;
    fn list(&self) -> Result<WorkerList, Refusal>;
    /// Sets the clock of the VM that the workers run in.
    fn set_clock(&self) -> anyhow::Result<()>;
}

/// Runs one [`Dispatch`] call at a time, so that a flood of orders occupies only one thread.
pub struct Workers(Arc<Mutex<Box<dyn Dispatch>>>);

impl Workers {
    pub fn new(dispatch: Box<dyn Dispatch>) -> Self {
        Self(Arc::new(Mutex::new(dispatch)))
    }

    pub async fn set_clock(&self) -> Result<(), Refusal> {
        let failed = |error| Reason::JailUnavailable.because(format!("{error:#}"));
        self.run_exclusively(move |dispatch| dispatch.set_clock().map_err(failed))
            .await
    }

    async fn run_exclusively<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Dispatch) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let dispatch = self.0.clone().lock_owned().await;
        let done = tokio::task::spawn_blocking(move || call(&**dispatch)).await;
        done.unwrap_or_else(|_| {
            Err(Reason::Internal
                .because("the order did not finish; list the workers to see their phases"))
        })
    }
}

pub async fn route(
    caller: &Caller<'_>,
    verb: &str,
    request: Request<Incoming>,
    entry: &mut AuditEntry,
) -> Result<Response<Body>, Refusal> {
    let (broker, config) = (caller.broker, &caller.rules.config);
    if caller.agent.name != config.manager.agent.name {
        return Err(
            Reason::NotManager.because("only the manager can direct workers; send it a message")
        );
    }
    let order = match verb {
        "list" => {
            return Ok(http::json(
                &broker
                    .workers
                    .run_exclusively(|dispatch| dispatch.list())
                    .await?,
            ));
        }
        "start" => WorkerOrder::Start(None),
        "suspend" => WorkerOrder::Suspend,
        "resume" => WorkerOrder::Resume,
        "stop" => WorkerOrder::Stop,
        _ => {
            return Err(
                Reason::UnknownRoute.because("use /worker/start, list, suspend, resume or stop")
            );
        }
    };
    let WorkerRequest { worker, task } = read_json_body(request).await?;
    entry.subject = Some(worker.clone());
    caller.rules.worker(&worker)?;
    let order = match (order, task.filter(|task| !task.is_empty())) {
        (order, None) => order,
        (WorkerOrder::Start(_), Some(task)) if !task.contains('\0') => {
            WorkerOrder::Start(Some(task))
        }
        _ => {
            return Err(Reason::Malformed
                .because("only /worker/start takes a task, and the task must not contain NUL"));
        }
    };
    if matches!(order, WorkerOrder::Start(_) | WorkerOrder::Resume) {
        broker.ledger.refuse_revoked(&worker)?;
    }
    let name = worker.clone();
    let phase = broker
        .workers
        .run_exclusively(move |dispatch| dispatch.order(&name, order))
        .await?;
    Ok(http::json(&WorkerReply { worker, phase }))
}
