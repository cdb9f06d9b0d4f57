//! Starts the broker's process, and shuts the process down on a signal.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::auth::rules::AccessRules;
use super::auth::{ca, keys, ledger};
use super::listen::admin::AdminPort;
use super::listen::jail;
use super::tools::supervisor::Supervisor;
use super::{Broker, Dispatch, audit, mail, process, watchdog, workers};
use crate::config::Config;
use crate::util::progress;

/// How long to wait for the lock, in case the previous broker is still shutting down.
const LOCK_WAIT: Duration = Duration::from_secs(2);
/// The open-file limit to ask for. macOS allows no higher value.
const MAX_OPEN_FILES: u64 = 10_240;

/// Runs the broker until SIGTERM or SIGINT. `aliases` are extra names and addresses for the server
/// certificate.
pub fn serve(config: Config, aliases: &[String], dispatch: Box<dyn Dispatch>) -> Result<()> {
    let state = config.state_dir();
    crate::config::require_own_state(&config)?;
    let lock = process::try_lock(&state, LOCK_WAIT)?
        .context("this instance's broker is already running; stop it first")?;
    let _daemon = process::daemon(&state).lock_as_daemon()?;
    // Save the ledger before creating any key, so that keys never exist without a ledger.
    let ledger = ledger::Ledger::open(&state)?;
    if !ledger.is_saved() {
        ledger.save()?;
    }
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(
            Resource::RLIMIT_NOFILE,
            soft.max(MAX_OPEN_FILES.min(hard)),
            hard,
        );
    }
    let (jail_port, admin_port) = (config.broker.jail_port, config.broker.admin_port);
    let broker = Arc::new(Broker {
        rules: Mutex::new(Arc::new(AccessRules::new(config)?)),
        aliases: aliases.to_vec(),
        ledger,
        authority: Arc::new(ca::Authority::open(&state)?),
        signer: keys::Signer::open(&state)?,
        audit: audit::Log::open(&state)?,
        workers: workers::Workers::new(dispatch),
        mail: mail::Mail::new(&state),
        tickets: Default::default(),
        connections: Default::default(),
        sessions: Default::default(),
        ready_tools: Default::default(),
    });
    let tls = broker
        .authority
        .server_config(aliases)
        .context("cannot make the serving certificate")?;
    let admin = AdminPort::new(
        broker.clone(),
        Supervisor::new(broker.ready_tools.clone())?,
        &keys::admin_token(&state)?,
    );

    // Each port has its own thread, so that load from the jail cannot delay a revocation.
    let (jail_runtime, admin_runtime) = (runtime()?, runtime()?);
    let jail_listener = bind(&jail_runtime, jail_port.get(), "jail_port")?;
    let admin_listener = bind(&admin_runtime, admin_port.get(), "admin_port")?;
    process::save_start_info(&broker.rules().config, aliases)?;
    jail_runtime.spawn(jail::listen(broker.clone(), jail_listener, tls.into()));
    admin_runtime.spawn(admin.clone().listen(admin_listener));
    let (stop_jail, stopped) = oneshot::channel::<()>();
    let jail = std::thread::Builder::new()
        .name("jail".into())
        .spawn(move || {
            let _ = jail_runtime.block_on(stopped);
            jail_runtime.shutdown_timeout(Duration::from_millis(200));
        })?;

    let outcome = admin_runtime.block_on(async {
        let (mut terminate, mut interrupt) = (
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        );
        let run = async {
            admin.supervisor.apply(&broker.rules().config).await?;
            admin.set_ready();
            progress::say(format_args!(
                "broker ready: jail 127.0.0.1:{jail_port}, admin 127.0.0.1:{admin_port}"
            ));
            std::future::pending().await
        };
        let outcome = tokio::select! {
            failed = run => failed,
            failed = watchdog::run(&broker, &lock) => failed,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        };
        drop(stop_jail);
        admin.supervisor.stop_all().await;
        outcome
    });
    let _ = jail.join();
    admin_runtime.shutdown_background();
    outcome.and_then(|()| {
        if broker.ledger.is_saved() {
            Ok(())
        } else {
            broker.ledger.save()
        }
    })
}

fn runtime() -> Result<Runtime> {
    Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the broker's runtime")
}

fn bind(runtime: &Runtime, port: u16, key: &str) -> Result<TcpListener> {
    let _inside = runtime.enter();
    let listen = || {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, port)))?;
        socket.listen(1024)
    };
    // Retry, because a killed broker can release its lock shortly before its sockets close.
    let retries = (0..40).find_map(|_| {
        listen()
            .inspect_err(|_| std::thread::sleep(Duration::from_millis(5)))
            .ok()
    });
    retries.map_or_else(listen, Ok).with_context(|| {
        format!("cannot listen on 127.0.0.1:{port}; stop what is using it, or change broker.{key}")
    })
}
