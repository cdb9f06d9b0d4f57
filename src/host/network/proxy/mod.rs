//! The egress proxy: the host's end of every connection that a jail makes by name.
//!
//! The guest says only which name and port it wants. The proxy decides, resolves the name, checks
//! each address, and dials. Guest root chooses every byte that arrives here.

mod client_hello;
mod connection;
mod dial;
mod http;
mod http_request;
pub mod log;
pub mod settings;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::{FromRawFd, RawFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::IpNet;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{AbortHandle, spawn_blocking, spawn_local};

use self::log::{Log, Subject};
use self::settings::Settings;
use super::addresses;
use crate::policy::Protocol;
use crate::policy::names::{Decision, Destination, EgressRule, NameRules};
use crate::util::{files, progress};

pub const COMMAND: &str = "serve-egress";
const MAX_CONNECTIONS: usize = 1024;
const DESCRIPTORS: u64 = 4 * MAX_CONNECTIONS as u64;
/// How often the log is saved, and the host's networks are read.
const TICK: Duration = Duration::from_millis(250);

/// The arguments of the hidden `lever serve-egress` command.
#[derive(clap::Args)]
pub struct ProxyArgs {
    /// The instance's state directory.
    state: PathBuf,
    /// An inherited descriptor of the listening socket.
    listener: RawFd,
}

struct Proxy {
    state: PathBuf,
    settings: RefCell<Settings>,
    rules: RefCell<NameRules>,
    on_link: RefCell<Vec<IpNet>>,
    answers: dial::Answers,
    log: RefCell<Log>,
    open: RefCell<HashMap<u64, OpenConnection>>,
    next_id: Cell<u64>,
}

/// What a change of the rules needs to know of a connection.
struct OpenConnection {
    task: AbortHandle,
    /// Set once the name has been allowed.
    to: Option<Destination>,
    /// The addresses that have been allowed for it.
    addresses: Vec<IpAddr>,
}

/// Why a connection or a request goes no further.
struct Refusal {
    rule: EgressRule,
    detail: Option<String>,
}

impl ProxyArgs {
    /// Runs until it gets SIGTERM, or its settings are gone. SIGHUP makes it read them again.
    pub fn serve(self) -> Result<()> {
        let (now, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, DESCRIPTORS.clamp(now, most), most)?;
        // SAFETY: the parent left this descriptor open for the process, and nothing else uses it.
        let listener = unsafe { std::net::TcpListener::from_raw_fd(self.listener) };
        listener.set_nonblocking(true)?;
        // A `LocalSet` would make a system call each time that a task wakes.
        let runtime = tokio::runtime::LocalRuntime::new()?;
        let ended = runtime.block_on(run(self.state, listener));
        // A lookup cannot be cancelled, so do not wait for it.
        runtime.shutdown_background();
        ended
    }
}

async fn run(state: PathBuf, listener: std::net::TcpListener) -> Result<()> {
    let mut reload = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let settings = Settings::read(&state)?.context("the proxy has no settings")?;
    let log = Log::open(&state).unwrap_or_else(|error| {
        progress::warn(format_args!("starting a new egress log: {error:#}"));
        Log::default()
    });
    let proxy = Rc::new(Proxy {
        rules: settings.rules.compile().into(),
        settings: settings.into(),
        on_link: addresses::on_link()?.into(),
        answers: dial::Answers::default(),
        log: log.into(),
        open: RefCell::default(),
        next_id: Cell::default(),
        state,
    });
    proxy.acknowledge()?;
    spawn_local(proxy.clone().accept(TcpListener::from_std(listener)?));
    spawn_local(proxy.clone().keep_saving_log());

    let mut tick = tokio::time::interval(TICK);
    tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    while proxy.state.join(settings::FILE).exists() {
        tokio::select! {
            _ = tick.tick() => proxy.follow_host()?,
            _ = reload.recv() => proxy.reload().await?,
            _ = terminate.recv() => break,
        }
    }
    let save = proxy.log.borrow_mut().take_changes(&proxy.state);
    save.map_or(Ok(()), |save| save())
}

impl Proxy {
    async fn accept(self: Rc<Self>, listener: TcpListener) {
        loop {
            let client = crate::protocol::http::accept(&listener).await;
            if self.open.borrow().len() < MAX_CONNECTIONS {
                self.add(client);
            } else {
                self.count("*", 0, EgressRule::OverLimit, None);
                drop(crate::util::relay::ResetOnDrop::new(client));
            }
        }
    }

    fn add(self: &Rc<Self>, client: TcpStream) {
        let id = self.next_id.replace(self.next_id.get() + 1);
        let proxy = self.clone();
        let task = spawn_local(async move {
            let _ = connection::serve(&proxy, id, client).await;
            proxy.open.borrow_mut().remove(&id);
        });
        let open = OpenConnection {
            task: task.abort_handle(),
            to: None,
            addresses: Vec::new(),
        };
        self.open.borrow_mut().insert(id, open);
    }

    /// Decides by the name. An allowed connection is judged again at each change of the rules.
    fn admit(&self, id: u64, to: &Destination) -> Result<(), Refusal> {
        let decision = self.rules.borrow().decide(to);
        if !decision.is_allowed() {
            return Err(decision.into());
        }
        if let Some(open) = self.open.borrow_mut().get_mut(&id) {
            open.to = Some(to.clone());
        }
        Ok(())
    }

    /// Like [`Self::admit`], for an address that is about to be dialled.
    fn admit_address(&self, id: u64, to: &Destination, address: IpAddr) -> Result<(), Refusal> {
        let (rules, on_link) = (self.rules.borrow(), self.on_link.borrow());
        let decision = rules.decide_address(to, address, &on_link);
        if !decision.is_allowed() {
            return Err(decision.into());
        }
        if let Some(open) = self.open.borrow_mut().get_mut(&id)
            && !open.addresses.contains(&address)
        {
            open.addresses.push(address);
        }
        Ok(())
    }

    async fn reload(&self) -> Result<()> {
        let settings = Settings::read(&self.state)?.context("the proxy's settings are gone")?;
        self.rules.replace(settings.rules.compile());
        self.settings.replace(settings);
        self.answers.forget();
        self.cut_forbidden();
        // Let the tasks that were cut close their sockets.
        tokio::task::yield_now().await;
        self.acknowledge()
    }

    fn acknowledge(&self) -> Result<()> {
        let digest = self.settings.borrow().digest();
        files::write_synced(&self.state.join(settings::IN_FORCE_FILE), digest.as_bytes())
    }

    fn follow_host(&self) -> Result<()> {
        let on_link = addresses::on_link()?;
        if self.on_link.replace(on_link.clone()) != on_link {
            self.cut_forbidden();
        }
        Ok(())
    }

    fn cut_forbidden(&self) {
        let (rules, on_link) = (self.rules.borrow(), self.on_link.borrow());
        self.open.borrow_mut().retain(|_, open| {
            let Some(to) = &open.to else {
                return true;
            };
            let by_address = |&address| rules.decide_address(to, address, &on_link);
            let mut decisions = open
                .addresses
                .iter()
                .map(by_address)
                .chain([rules.decide(to)]);
            let Some(forbidding) = decisions.find(|decision| !decision.is_allowed()) else {
                return true;
            };
            open.task.abort();
            self.record(to, forbidding.into());
            false
        });
    }

    /// A full disk must not stop the proxy, and the next change tries again.
    async fn keep_saving_log(self: Rc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            let save = self.log.borrow_mut().take_changes(&self.state);
            if let Some(save) = save {
                let _ = spawn_blocking(save).await;
            }
        }
    }

    fn record_allowed(&self, to: &Destination) {
        let entry = self.rules.borrow().decide(to).entry();
        self.count(&to.host.to_string(), to.port, EgressRule::AllowHosts, entry);
    }

    fn record(&self, to: &Destination, refusal: Refusal) {
        self.count(&to.host.to_string(), to.port, refusal.rule, refusal.detail);
    }

    fn count(&self, host: &str, port: u16, rule: EgressRule, detail: Option<String>) {
        let subject = Subject {
            host: host.to_owned(),
            port,
            protocol: Protocol::Tcp,
            rule,
        };
        self.log.borrow_mut().count(subject, detail);
    }
}

impl Refusal {
    fn because(rule: EgressRule, detail: impl std::fmt::Display) -> Self {
        let detail = crate::util::text::clip(&format!("{detail:#}"), 200);
        Self {
            rule,
            detail: Some(detail),
        }
    }
}

impl From<EgressRule> for Refusal {
    fn from(rule: EgressRule) -> Self {
        Self { rule, detail: None }
    }
}

impl From<Decision> for Refusal {
    fn from(decision: Decision) -> Self {
        Self {
            rule: decision.rule(),
            detail: decision.entry(),
        }
    }
}
