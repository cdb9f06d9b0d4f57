//! The root helper, `lever-agent control`. It answers the requests in `protocol::control`.
//!
//! Every subprocess is slow under emulation, so the helper reads `/proc` and other files itself.

mod end_command;
mod firewall;
mod inspect;
mod names;
mod network;
mod output;
mod podman;
mod ready_image;
pub mod relay;
mod resolver;
mod run_user;
mod seccomp;
mod start_agent;

use std::io::{self, BufRead, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_settime};
use serde_json::Value;

use self::run_user::RunUser;
use crate::protocol::control::{
    Call, ContainerRequest, DiscardAgents, ListAgents, LoadImages, ROOT_PATH, Request, SetClock,
    SystemRequest,
};
use crate::util::process::Cmd;

/// The limit on one subprocess. The host has its own limit on the whole request.
const COMMAND_LIMIT: Duration = Duration::from_secs(600);

/// Answers one request, which is `argument` or else the first line of stdin.
pub fn serve(argument: Option<String>) -> Result<()> {
    let line = match argument {
        Some(line) => line,
        None => io::stdin().lock().lines().next().context("no request")??,
    };
    let reply = match serde_json::from_str(&line).context("cannot read the request")? {
        Request::System(request) => answer_as_root(request),
        Request::Containers(request) => answer_as_run_user(request),
    };
    write_reply(reply)
}

pub fn write_reply(reply: Result<Value>) -> Result<()> {
    let line = serde_json::to_string(&reply.map_err(|error| format!("{error:#}")))? + "\n";
    Ok(io::stdout().write_all(line.as_bytes())?)
}

/// The runner's probe server calls this too, so that the runner needs no new process for a request.
pub fn answer_as_root(request: SystemRequest) -> Result<Value> {
    match request {
        SystemRequest::Inspect(request) => answer(request, inspect::inspect),
        SystemRequest::ListResolvers(request) => answer(request, |list| names::resolvers(list.0)),
        SystemRequest::CommitRules(request) => answer(request, firewall::commit),
        SystemRequest::DeleteRules(request) => answer(request, firewall::delete_rules),
        SystemRequest::PinAlias(request) => answer(request, names::pin_alias),
        SystemRequest::SetUpNames(request) => answer(request, resolver::set_up),
        SystemRequest::SetClock(request) => answer(request, set_clock),
        SystemRequest::EndCommand(request) => answer(request, end_command::end_command),
        SystemRequest::DescribeNetwork(request) => answer(request, network::describe),
        SystemRequest::ListRuleset(request) => answer(request, |_| firewall::nft_ruleset()),
        SystemRequest::RunNft(request) => answer(request, firewall::run_nft),
        SystemRequest::RestoreRules(request) => answer(request, firewall::restore_rules),
    }
}

/// The process cannot become root again afterwards.
fn answer_as_run_user(request: ContainerRequest) -> Result<Value> {
    use ContainerRequest as Asked;

    let Some(user) = RunUser::find()? else {
        // The guest has never been provisioned, so it has no agents.
        return match request {
            Asked::ListAgents(request) => answer(request, |_| Ok(Vec::new())),
            _ => anyhow::bail!("the guest has not been provisioned; run `lever apply`"),
        };
    };
    let changes_agents = matches!(
        request,
        Asked::StartAgent(_)
            | Asked::PauseAgent(_)
            | Asked::RemoveAgent(_)
            | Asked::DiscardAgents(_)
    );
    let _lock = changes_agents.then(run_user::lock_agents).transpose()?;
    if matches!(&request, Asked::StartAgent(start) if start.container.kvm) {
        user.give_kvm()?;
    }
    user.drop_privileges()?;

    match request {
        Asked::StartAgent(request) => answer(request, |start| start_agent::start(&user, &start)),
        Asked::ListAgents(request) => answer(request, |ListAgents| podman::list(&user)),
        Asked::PauseAgent(request) => answer(request, |agent| podman::pause(&user, &agent.0)),
        Asked::RemoveAgent(request) => answer(request, |agent| podman::remove(&user, &agent.0)),
        Asked::DiscardAgents(request) => {
            answer(request, |DiscardAgents| podman::discard_all(&user))
        }
        Asked::ReadLog(request) => answer(request, |agent| podman::log_tail(&user, &agent.0)),
        Asked::ReadOutput(request) => answer(request, |read| output::read(&user, &read)),
        Asked::HasReadyImage(request) => {
            answer(request, |id| Ok(ready_image::is_unpacked(&user, &id.0)))
        }
        Asked::UnpackReadyImage(request) => answer(request, |id| ready_image::unpack(&user, &id.0)),
        Asked::HasImage(request) => answer(request, |image| podman::has_image(&user, &image.0)),
        Asked::LoadImages(request) => answer(request, |LoadImages| podman::load(&user)),
    }
}

/// Makes the compiler check that `handler` returns the type that the host expects.
fn answer<C: Call>(request: C, handler: impl FnOnce(C) -> Result<C::Reply>) -> Result<Value> {
    Ok(serde_json::to_value(handler(request)?)?)
}

fn set_clock(SetClock(seconds): SetClock) -> Result<()> {
    let time = nix::sys::time::TimeSpec::new(seconds, 0);
    Ok(clock_settime(ClockId::CLOCK_REALTIME, time)?)
}

fn command(program: &str) -> Cmd {
    Cmd::new(program, ROOT_PATH.as_ref())
}

/// A file that cannot be read counts as empty.
fn read_or_empty(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}
