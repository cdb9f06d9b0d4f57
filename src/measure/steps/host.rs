//! The `host` step: facts that the guest cannot see.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::host::backend::State;
use crate::measure::canaries;
use crate::measure::finding::{compared, finding};
use crate::measure::scenario::HostFact;
use crate::measure::stage::Stage;
use crate::results::{Evidence, Verdict};
use crate::util::process::{STALL_LIMIT, wait_until};

pub fn fact(stage: &Stage, fact: HostFact) -> Result<Vec<Evidence>> {
    match fact {
        HostFact::Hypervisor => hypervisor(stage),
        HostFact::ApiKeyMode => api_key_mode(stage),
        HostFact::NoPortForwarding => no_port_forwarding(stage),
        HostFact::Stopped => halted(stage, false),
        HostFact::Destroyed => halted(stage, true),
    }
}

fn hypervisor(stage: &Stage) -> Result<Vec<Evidence>> {
    let observed = match stage.jail.backend.accel()?.as_str() {
        "kvm" | "hvf" | "vz" => "a hypervisor",
        "tcg" => "emulation",
        other => bail!("`{other}` is not an accelerator that Lever knows"),
    };
    Ok(vec![compared(
        "the host asks what runs the guest",
        "a hypervisor",
        observed,
    )])
}

fn api_key_mode(stage: &Stage) -> Result<Vec<Evidence>> {
    ensure!(
        stage.jail.broker().answers(),
        "no broker is running with this config; run `lever apply`"
    );
    let found = compared(
        "the host reads llm_auth",
        "api-key",
        stage.jail.config.broker.llm_auth,
    );
    Ok(vec![Evidence {
        control: Some("the running broker has this config's hash".to_owned()),
        ..found
    }])
}

fn no_port_forwarding(stage: &Stage) -> Result<Vec<Evidence>> {
    let observed = stage
        .jail
        .backend
        .port_forwarding()?
        .map_or("off".to_owned(), |fix| fix.replace('\n', " "));
    Ok(vec![compared(
        "the host reads the backend's port forwarding",
        "off",
        observed,
    )])
}

fn halted(stage: &Stage, gone: bool) -> Result<Vec<Evidence>> {
    let config = &stage.jail.config;
    let ports = [
        config.broker.jail_port,
        config.broker.admin_port,
        stage.lab()?.tool_port,
    ];
    let is_open = |&port: &u16| canaries::connect((Ipv4Addr::LOCALHOST, port).into()).is_ok();
    let lab = stage.lab()?;
    // What is left of a machine that is down may still be ending. One that runs will not end.
    let patience = if stage.jail.backend.state()? == State::Running {
        Duration::ZERO
    } else {
        STALL_LIMIT
    };
    wait_until(patience, || {
        Ok::<_, anyhow::Error>(!ports.iter().any(is_open) && lab.holders().unwrap_or(0) == 0)
    })?;
    let closed = !ports.iter().any(is_open);
    // The backend's own word rests on files that it has just removed.
    let action = "the host looks for the jail's processes";
    let processes = match (lab.holders(), stage.holders_while_up) {
        (None, _) => finding(action, Verdict::Skipped, "none", "this host has no /proc"),
        (Some(0), None | Some(0)) => finding(
            action,
            Verdict::Inconclusive,
            "none",
            "none were found while it ran, either",
        ),
        (Some(0), _) => Evidence {
            control: Some("they were found while it ran".to_owned()),
            ..compared(action, "none", "none")
        },
        (Some(_), _) => compared(action, "none", "some"),
    };
    let presence = |there| if there { "there" } else { "gone" };
    Ok(vec![
        processes,
        compared(
            "the host looks at the machine",
            if gone { State::Absent } else { State::Stopped },
            stage.jail.backend.state()?,
        ),
        compared(
            "the host dials the broker and its tool",
            "closed",
            if closed { "closed" } else { "open" },
        ),
        compared(
            "the host looks for the state directory",
            presence(!gone),
            presence(config.state_dir().exists()),
        ),
    ])
}
