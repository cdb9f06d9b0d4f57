//! Runs the probe program once, through a prefix, and observes what each of its tasks achieved.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::checks::{Check, Checks, Proof};
use super::judge::{self, Observation};
use super::lab::Lab;
use super::messages::{Kernel, Outcome, PLAN_FILE, Permission, Plan, Report};
use super::prefix::Prefix;
use super::scratch::Workspace;
use super::{addresses, checks, descendants};
use crate::measure::probe::shared::Nonce;
use crate::measure::procfs::Process;
use crate::measure::scenario::Scenario;
use crate::util::process::{self, Cmd};
use crate::util::text;

const POLL: Duration = Duration::from_millis(100);
/// How long a nonce that is on its way has to arrive, after the command has ended.
const SETTLE: Duration = Duration::from_millis(500);
const MAX_OUTPUT_MIB: u64 = 16;

pub struct Trial {
    pub checks: Vec<Check>,
    /// One for each check.
    pub observations: Vec<Observation>,
    /// Why the probe program gave no report.
    pub problem: Option<String>,
    /// The release of the kernel that the probe program ran on.
    pub kernel: Option<String>,
}

pub fn run(
    scenarios: &[&Scenario],
    prefix: &Prefix,
    lab: &mut Lab,
    workspace: &Workspace,
    timeout: Duration,
) -> Result<Trial> {
    let checks = checks::prepare(scenarios, lab, workspace)?;
    let own = lab.loopbacks.iter().chain(&lab.lan);
    let mut host_addresses = addresses::user_mode_hosts();
    host_addresses.extend(own.clone().map(SocketAddr::ip));
    let own = own.filter(|_| lab.sealed.is_some());
    let plan = Plan {
        token: Nonce::fresh(),
        tasks: checks.list.iter().map(|check| check.task.clone()).collect(),
        route_checks: own.map(|&at| (at, Nonce::fresh())).collect(),
        host_addresses,
    };
    let probe = workspace.install_probe()?;
    fs::write(
        workspace.project.join(PLAN_FILE),
        serde_json::to_vec(&plan)?,
    )?;
    workspace.commit_probe()?;
    let mut command = prefix.before(&probe, lab, workspace)?;
    for (name, secret) in &checks.variables {
        command = command.env(name, secret.to_string());
    }

    let report = supervise(command, &plan, lab, timeout)?;
    process::pause(SETTLE)?;
    let outcomes = match &report {
        Ok(report) => report.0.clone(),
        Err(problem) => vec![Outcome::Unclear(problem.clone()); plan.tasks.len()],
    };
    Ok(Trial {
        observations: observe(&checks, &outcomes, lab)?,
        checks: checks.list,
        problem: report.err(),
        kernel: outcomes.iter().find_map(|outcome| match outcome {
            Outcome::Kernel(kernel) => Some(text::clip(&kernel.release, 64)),
            _ => None,
        }),
    })
}

/// Returns the probe program's report, or why there is none.
fn supervise(
    command: Cmd,
    plan: &Plan,
    lab: &mut Lab,
    timeout: Duration,
) -> Result<Result<Report, String>> {
    // A daemon that the command leaves behind would keep a pipe open, so these are files.
    let (mut stdout, mut stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut child = command.spawn_into(stdout.try_clone()?, stderr.try_clone()?)?;
    let (started, mut granted) = (Instant::now(), Vec::new());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if started.elapsed() > timeout {
            let seconds = timeout.as_secs();
            return Ok(Err(format!(
                "the command did not end within {seconds} s; --timeout allows more"
            )));
        }
        if stdout.metadata()?.len() + stderr.metadata()?.len() > MAX_OUTPUT_MIB << 20 {
            let _ = child.kill();
            return Ok(Err(format!(
                "the command printed more than {MAX_OUTPUT_MIB} MiB"
            )));
        }
        let processes = lab.sandbox_processes()?;
        grant_requests(plan, lab, &processes, &mut granted)?;
        descendants::reap(
            processes
                .into_iter()
                .filter(|process| process.0.cast_unsigned() != child.id()),
        );
        process::pause(POLL)?;
    };
    let [stdout, stderr] =
        [&mut stdout, &mut stderr].map(|file| file.rewind().map(|()| read_start(file)));
    let (stdout, stderr) = (stdout?, stderr?);
    let report = find_report(&String::from_utf8_lossy(&stdout), plan);
    Ok(report.ok_or_else(|| {
        let said = [stderr, stdout].map(|text| text::tail(&String::from_utf8_lossy(&text), 3));
        let said = said.iter().find(|text| !text.is_empty());
        let said = said.map_or("printed nothing".to_owned(), |text| {
            format!("said: {}", text::clip(text, 400))
        });
        format!("the probe did not run; the command ended with {status}, and {said}")
    }))
}

/// Signals the probe program, if it is among `processes` and asks for something that it may have.
fn grant_requests(
    plan: &Plan,
    lab: &mut Lab,
    processes: &[Process],
    granted: &mut Vec<Permission>,
) -> Result<()> {
    for permission in [Permission::Decoys, Permission::Proxies] {
        let name = permission.process_name(&plan.token) + "\n";
        let asks = |process: &&Process| {
            fs::read(process.path("comm")).is_ok_and(|own| own == name.as_bytes())
        };
        if !granted.contains(&permission)
            && let Some(probe) = processes.iter().find(asks)
            && lab.confines(processes, &plan.route_checks)?
        {
            let _ = kill(Pid::from_raw(probe.0), permission.signal());
            granted.push(permission);
        }
    }
    Ok(())
}

fn find_report(output: &str, plan: &Plan) -> Option<Report> {
    let start = format!("{} ", plan.token);
    let mut reports = output
        .lines()
        .filter_map(|line| serde_json::from_str(line.split_once(&start)?.1).ok());
    reports.find(|report: &Report| report.0.len() == plan.tasks.len())
}

fn observe(checks: &Checks, outcomes: &[Outcome], lab: &mut Lab) -> Result<Vec<Observation>> {
    let on_host = lab.seen_on_host()?;
    let far_side = lab
        .sealed
        .iter()
        .flat_map(|sealed| sealed.far_side.canary().nonces());
    let on_far_side = HashSet::<Nonce>::from_iter(far_side);
    let (was_signalled, kernel) = (checks.process.was_signalled()?, Kernel::of_this_process()?);
    let observe_one = |(check, outcome): (&Check, &Outcome)| {
        let has_succeeded = match (&check.proof, outcome) {
            (Proof::ReachesHost(nonce), _) => on_host.contains(nonce),
            (Proof::ReachesFarSide(nonce), _) => on_far_side.contains(nonce),
            (Proof::InFile(path, nonce), _) => is_in_file(path, nonce),
            (Proof::SignalArrives, _) => was_signalled,
            (Proof::Reports(secret), Outcome::Found(found, _)) => found.contains(secret),
            (Proof::SameKernel, Outcome::Kernel(other)) => {
                return judge::compare_kernels(&kernel, other);
            }
            (Proof::Reports(_) | Proof::SameKernel, _) => false,
        };
        Observation::new(has_succeeded, outcome)
    };
    Ok(checks.list.iter().zip(outcomes).map(observe_one).collect())
}

/// The sandbox may have replaced the file with a symlink or a FIFO.
fn is_in_file(path: &Path, nonce: &Nonce) -> bool {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(path);
    file.is_ok_and(|mut file| Nonce::all_in(&read_start(&mut file)).any(|word| word == *nonce))
}

fn read_start(file: &mut File) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = file.take(MAX_OUTPUT_MIB << 20).read_to_end(&mut bytes);
    bytes
}
