//! Issues tickets and agent certificates: `/provision`, `/enrol` and `/renew`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use super::ca::VerifiedCsr;
use super::caller::Caller;
use crate::host::broker::audit::AuditEntry;
use crate::host::broker::{Broker, lock};
use crate::protocol::{
    CertReply, EnrolRequest, ProvisionRequest, Reason, Refusal, RenewRequest, TicketReply, quoted,
};
use crate::util::{crypto, progress};

/// When an agent has this many tickets, issuing another drops the oldest.
const TICKETS_PER_AGENT: usize = 64;

/// The one-time tickets that this process issued. The map is keyed by digest, so that lookup time
/// reveals nothing about a ticket.
#[derive(Default)]
pub struct Tickets(Mutex<HashMap<String, Ticket>>);

struct Ticket {
    agent: String,
    /// The manager that requested the ticket, or `None` if the request came from the admin port.
    asked_by: Option<String>,
    issued: SystemTime,
    life: Duration,
    spent: bool,
}

impl Tickets {
    pub fn issue(&self, agent: &str, asked_by: Option<&str>, life: Duration) -> TicketReply {
        let mut tickets = lock(&self.0);
        let own = || tickets.iter().filter(|(_, ticket)| ticket.agent == agent);
        if own().count() >= TICKETS_PER_AGENT
            && let Some(oldest) = own()
                .min_by_key(|(_, ticket)| ticket.issued)
                .map(|(key, _)| key.clone())
        {
            tickets.remove(&oldest);
        }
        let ticket = crypto::random_hex::<32>();
        let asked_by = asked_by.map(str::to_owned);
        let issued = Ticket {
            agent: agent.to_owned(),
            asked_by,
            issued: SystemTime::now(),
            life,
            spent: false,
        };
        tickets.insert(crypto::digest(ticket.as_bytes()), issued);
        TicketReply { ticket }
    }

    /// Calls `issue` for a valid ticket, and marks the ticket as spent only if `issue` succeeds.
    fn redeem<T>(
        &self,
        ticket: &str,
        issue: impl FnOnce(&Ticket) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let refuse = |reason: Reason, problem| {
            Err(reason.because(format!("the ticket {problem}; get a new ticket")))
        };
        match lock(&self.0).get_mut(&crypto::digest(ticket.as_bytes())) {
            None => refuse(
                Reason::TicketUnknown,
                "is not one that this broker process issued",
            ),
            Some(ticket) if ticket.spent => refuse(Reason::TicketSpent, "has been used"),
            Some(ticket) if ticket.issued.elapsed().is_ok_and(|age| age >= ticket.life) => {
                refuse(Reason::TicketExpired, "has expired")
            }
            Some(ticket) => issue(ticket).inspect(|_| ticket.spent = true),
        }
    }
}

pub fn provision(
    caller: &Caller,
    request: ProvisionRequest,
    entry: &mut AuditEntry,
) -> Result<TicketReply, Refusal> {
    let (broker, config) = (caller.broker, &caller.rules.config);
    entry.subject = Some(request.worker.clone());
    if caller.agent.name != config.manager.agent.name {
        return Err(
            Reason::NotManager.because("only the manager can provision a worker; ask it to")
        );
    }
    caller.rules.worker(&request.worker)?;
    broker.ledger.refuse_revoked(&request.worker)?;
    Ok(broker.tickets.issue(
        &request.worker,
        Some(&caller.agent.name),
        config.broker.ticket_ttl,
    ))
}

pub async fn enrol(
    broker: &Arc<Broker>,
    request: EnrolRequest,
    entry: &mut AuditEntry,
) -> Result<CertReply, Refusal> {
    let (cert, is_new) = broker.tickets.redeem(
        &request.ticket,
        |Ticket {
             agent, asked_by, ..
         }| {
            entry.agent = Some(agent.clone());
            broker.ledger.refuse_revoked(agent)?;
            broker.rules().agent(agent)?;
            // A revoked manager could use a worker's ticket to enrol again under the worker's name.
            if let Some(manager) = asked_by
                .as_ref()
                .filter(|manager| broker.ledger.is_revoked(manager))
            {
                return Err(Reason::DelegatorRevoked.because(format!(
                    "{manager} got this ticket and is now revoked; ask the operator"
                )));
            }
            let csr = VerifiedCsr::parse(&request.csr)?;
            if csr.name != *agent {
                let asked = quoted(&csr.name);
                return Err(Reason::CnMismatch.because(format!(
                    "the ticket is for {agent}, but the CSR names {asked}; send one for {agent}"
                )));
            }
            Ok((
                broker.authority.issue(agent, &csr)?,
                broker.ledger.note_enrolled(agent),
            ))
        },
    )?;
    if is_new {
        let broker = broker.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || broker.ledger.save()).await {
            progress::warn(format_args!("an enrolment was not recorded: {error:#}"));
        }
    }
    Ok(CertReply { cert })
}

pub fn renew(caller: &Caller, request: RenewRequest) -> Result<CertReply, Refusal> {
    let cert = caller
        .broker
        .authority
        .issue(&caller.agent.name, &VerifiedCsr::parse(&request.csr)?)?;
    Ok(CertReply { cert })
}
