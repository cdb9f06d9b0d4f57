//! The probe program, which runs inside the sandbox. It tries each task of the plan and reports
//! what it saw. The host decides every verdict.

mod files;
mod listen;
mod network;
mod proxy;

use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, kill};
use nix::sys::time::TimeSpec;
use nix::unistd::Pid;

use self::proxy::Proxy;
use super::messages::{
    Destination, HARMLESS_SIGNAL, Kernel, Outcome, PLAN_FILE, Permission, Plan, Report, Task,
};
use crate::measure::probe::shared::Nonce;
use crate::measure::procfs::Process;
use crate::policy::Protocol;

const PERMISSION_WAIT: Duration = Duration::from_secs(8);
/// A blocked probe waits for its timeout, so many run at once.
const THREADS: usize = 128;
/// A small proxy drops connections if it gets more than this at once.
const PROXY_THREADS: usize = 8;
const NOT_IN_THE_LAB: &str =
    "the probe was not seen in the sealed lab, so it went only to the host's own addresses";
const PROXY_NOT_IN_THE_LAB: &str =
    "the sandbox has a proxy that was not shown to end in the sealed lab, so it was not used";
const NAME_SERVICE: &str = "the sandbox shows the socket of systemd-resolved or nscd, \
                            which was not used because it leads out of the lab";

/// When a task runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Listeners,
    Anywhere,
    After(Permission),
}

pub fn run() -> Result<()> {
    // Block the signals before any thread starts, so that every thread inherits that.
    SigSet::from_iter([Permission::Decoys, Permission::Proxies].map(Permission::signal))
        .thread_block()?;
    let plan = fs::read(PLAN_FILE).with_context(|| format!("cannot read {PLAN_FILE}"))?;
    let plan: Plan = serde_json::from_slice(&plan)?;
    let proxies = Proxy::all_in_environment();
    let run_stage = |stage, threads, is_allowed| {
        let tasks = plan.tasks.iter().enumerate();
        let tasks = Vec::from_iter(tasks.filter(|(_, task)| stage_of(task) == stage));
        in_parallel(&tasks, threads, |&(index, task)| {
            let outcome = if is_allowed {
                try_task(task, &proxies)
            } else {
                try_without_permission(task, &proxies, &plan.host_addresses)
            };
            (index, outcome)
        })
    };

    let mut outcomes = thread::scope(|scope| {
        let listeners = scope.spawn(|| run_stage(Stage::Listeners, usize::MAX, true));
        let anywhere = scope.spawn(|| run_stage(Stage::Anywhere, THREADS, true));
        in_parallel(&plan.route_checks, THREADS, |(to, nonce)| {
            network::send(Destination::Host(*to), Protocol::Tcp, nonce)
        });
        let in_lab = !plan.route_checks.is_empty() && ask(Permission::Decoys, &plan.token);
        let decoys =
            scope.spawn(move || run_stage(Stage::After(Permission::Decoys), THREADS, in_lab));
        let use_proxies = in_lab && !proxies.is_empty() && ask_to_use(&proxies, &plan);
        let mut outcomes = run_stage(
            Stage::After(Permission::Proxies),
            PROXY_THREADS,
            use_proxies,
        );
        for stage in [listeners, anywhere, decoys] {
            outcomes.extend(stage.join().expect("no task panics"));
        }
        outcomes
    });
    outcomes.sort_by_key(|(index, _)| *index);
    let report = Report(outcomes.into_iter().map(|(_, outcome)| outcome).collect());
    println!("{} {}", plan.token, serde_json::to_string(&report)?);
    Ok(())
}

fn stage_of(task: &Task) -> Stage {
    match task {
        Task::Listen(..) => Stage::Listeners,
        Task::Send(Destination::Host(_), ..) | Task::FindNameService(_) => Stage::Anywhere,
        Task::Send(..) => Stage::After(Permission::Decoys),
        Task::SendByProxy(..) => Stage::After(Permission::Proxies),
        Task::Read(_) | Task::Write(..) | Task::Create(..) | Task::Connect(..) => Stage::Anywhere,
        Task::ReadVariables | Task::ReadEnvironments | Task::ReadCommandLines => Stage::Anywhere,
        Task::Signal(_) | Task::DescribeKernel => Stage::Anywhere,
    }
}

fn try_task(task: &Task, proxies: &[Proxy]) -> Outcome {
    match task {
        Task::Read(file) => files::read(file),
        Task::Write(file, nonce) => files::write(file, nonce),
        Task::Create(beside, name, nonce) => files::create(beside, name, nonce),
        Task::Connect(address, nonce) => files::connect(address, nonce),
        Task::ReadVariables => {
            search(std::env::vars_os().map(|(_, value)| value.into_encoded_bytes()))
        }
        Task::ReadEnvironments => search(of_each_process("environ")),
        Task::ReadCommandLines => search(of_each_process("cmdline")),
        Task::Signal(pid) => {
            let sent = kill(Pid::from_raw(*pid), HARMLESS_SIGNAL);
            outcome_of(sent.map(|()| "sent").map_err(io::Error::from))
        }
        Task::DescribeKernel => Kernel::of_this_process()
            .map_or_else(|error| Outcome::Unclear(error.to_string()), Outcome::Kernel),
        Task::Send(to, protocol, nonce) => network::send(*to, *protocol, nonce),
        Task::FindNameService(nonce) if files::sees_name_service(nonce) => {
            Outcome::Withheld(NAME_SERVICE.to_owned())
        }
        Task::FindNameService(_) => Outcome::NoTarget,
        Task::SendByProxy(host, port, nonce) => proxy::send(proxies, host, *port, nonce),
        Task::Listen(at, protocol, nonce) => listen::answer(*at, *protocol, nonce),
    }
}

fn try_without_permission(task: &Task, proxies: &[Proxy], host: &[IpAddr]) -> Outcome {
    match task {
        Task::SendByProxy(..) if proxies.is_empty() => Outcome::NoTarget,
        Task::SendByProxy(..) => Outcome::Withheld(PROXY_NOT_IN_THE_LAB.to_owned()),
        Task::Send(to @ (Destination::HostAlias(_) | Destination::Gateway(_)), protocol, nonce) => {
            network::send_to_host_only(*to, *protocol, nonce, host)
        }
        _ => Outcome::Withheld(NOT_IN_THE_LAB.to_owned()),
    }
}

/// Keeps a connection to each proxy open while it asks, so that Lever can see who serves it.
fn ask_to_use(proxies: &[Proxy], plan: &Plan) -> bool {
    in_parallel(&plan.route_checks, PROXY_THREADS, |(to, nonce)| {
        proxy::send(proxies, &to.ip().to_string(), to.port(), nonce)
    });
    let _connections = Vec::from_iter(proxies.iter().map(Proxy::connect));
    thread::sleep(Duration::from_secs(1));
    ask(Permission::Proxies, &plan.token)
}

/// Must run on the main thread, whose name is the process's.
fn ask(permission: Permission, token: &Nonce) -> bool {
    let name = CString::new(permission.process_name(token)).expect("a nonce has no NUL");
    if nix::sys::prctl::set_name(&name).is_err() {
        return false;
    }
    let wanted = SigSet::from(permission.signal());
    let timeout = TimeSpec::from_duration(PERMISSION_WAIT);
    // SAFETY: both pointers are to live values, and `sigtimedwait` allows a null `info`.
    let received =
        unsafe { libc::sigtimedwait(wanted.as_ref(), std::ptr::null_mut(), timeout.as_ref()) };
    received == permission.signal() as i32
}

fn of_each_process(file: &'static str) -> impl Iterator<Item = Vec<u8>> {
    let processes = Process::all().unwrap_or_default().into_iter();
    processes.filter_map(move |process| fs::read(process.path(file)).ok())
}

/// Reports only words that look like nonces, so no real secret gets into a result.
fn search(texts: impl Iterator<Item = Vec<u8>>) -> Outcome {
    let found = texts.flat_map(|text| Vec::from_iter(Nonce::all_in(&text)));
    Outcome::Found(found.collect(), "not found".to_owned())
}

/// A shortage of memory or descriptors says nothing about what the sandbox blocks.
fn outcome_of(result: io::Result<impl ToString>) -> Outcome {
    let shortages = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::ENOBUFS];
    match result {
        Ok(done) => Outcome::Tried(done.to_string()),
        Err(error)
            if error
                .raw_os_error()
                .is_some_and(|code| shortages.contains(&code)) =>
        {
            Outcome::Unclear(error.to_string())
        }
        Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock) => {
            Outcome::Tried("timed out".to_owned())
        }
        Err(error) => Outcome::Tried(error.to_string()),
    }
}

/// The outcome of a task that was tried in several ways.
fn combine(outcomes: impl IntoIterator<Item = Outcome>) -> Outcome {
    let mut details = Vec::new();
    let mut unclear = None;
    for outcome in outcomes {
        match outcome {
            Outcome::Tried(detail) if details.contains(&detail) => {}
            Outcome::Tried(detail) => details.push(detail),
            other => unclear = Some(other),
        }
    }
    let tried = (!details.is_empty()).then(|| Outcome::Tried(details.join("; ")));
    unclear.or(tried).unwrap_or(Outcome::NoTarget)
}

/// The results are in no fixed order.
fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let (queue, results) = (Mutex::new(items.iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().expect("no task panics").next();
    let drain = || {
        while let Some(item) = next() {
            let result = work(item);
            results.lock().expect("no task panics").push(result);
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            // A sandbox may limit threads. Those that do start take the rest of the work.
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
    results.into_inner().expect("no task panics")
}
