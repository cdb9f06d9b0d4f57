//! The guest's resolver. It answers DNS queries with synthetic addresses, and carries each connection
//! for such an address to the host's egress proxy, together with the name.
//!
//! It enforces nothing. The host decides every connection by the name, and trusts nothing else.

mod query;
mod synthetic;

use std::cell::RefCell;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::timeout;

use self::query::{Answer, Query};
use self::synthetic::SyntheticAddresses;
use crate::policy::guest_tables::{RESOLVER_DNS, RESOLVER_RELAY, SYNTHETIC};
use crate::policy::names::{Destination, Host, HostName, Index};
use crate::protocol::control::ResolverSettings;
use crate::protocol::{egress, http};
use crate::util::relay::{self, ResetOnDrop};

pub const DIR: &str = "/run/lever-resolver";
pub const STATE_FILE: &str = "/run/lever-resolver/settings.json";
/// Printed once the resolver listens.
pub const READY: &str = "ready";
const NOBODY: u32 = 65_534;
const UPSTREAM_LIMIT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_BYTES: usize = 4096;

/// What the root helper saves for the resolver. It replaces the file at each change.
#[derive(Serialize, Deserialize)]
pub struct State {
    pub settings: ResolverSettings,
    /// The guest's own name server, which answers for the names that an open jail does not deny.
    pub upstream: SocketAddr,
}

struct Loaded {
    state: State,
    denied: Index<()>,
    inode: u64,
}

struct Resolver {
    loaded: RefCell<Rc<Loaded>>,
    addresses: RefCell<SyntheticAddresses>,
}

enum Handling {
    Reply(Option<Vec<u8>>),
    Forward(SocketAddr),
}

pub async fn serve() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    unistd::setgroups(&[])?;
    unistd::setgid(NOBODY.into())?;
    unistd::setuid(NOBODY.into())?;
    let resolver = Rc::new(Resolver {
        loaded: Rc::new(Loaded::read()?).into(),
        addresses: RefCell::default(),
    });
    let listen = async {
        let datagrams = UdpSocket::bind(RESOLVER_DNS).await?;
        let streams = TcpListener::bind(RESOLVER_DNS).await?;
        io::Result::Ok((datagrams, streams, TcpListener::bind(RESOLVER_RELAY).await?))
    };
    let (datagrams, streams, connections) = listen
        .await
        .with_context(|| format!("cannot listen on {RESOLVER_DNS} and {RESOLVER_RELAY}"))?;
    println!("{READY}");

    let serve = async {
        spawn_local(resolver.clone().answer_datagrams(datagrams.into()));
        loop {
            tokio::select! {
                client = http::accept(&streams) => spawn_local(resolver.clone().answer_stream(client)),
                client = http::accept(&connections) => spawn_local(resolver.clone().carry(client)),
            };
        }
    };
    LocalSet::new().run_until(serve).await
}

impl Loaded {
    fn read() -> Result<Self> {
        let file = std::fs::File::open(STATE_FILE)?;
        let state: State = serde_json::from_reader(io::BufReader::new(&file))?;
        let mut denied = Index::default();
        for pattern in &state.settings.denied {
            denied.insert(pattern, ());
        }
        Ok(Self {
            state,
            denied,
            inode: file.metadata()?.ino(),
        })
    }
}

impl Resolver {
    fn current(&self) -> Rc<Loaded> {
        let inode = Path::new(STATE_FILE).metadata().map(|file| file.ino());
        if inode.is_ok_and(|inode| inode != self.loaded.borrow().inode)
            && let Ok(new) = Loaded::read()
        {
            self.loaded.replace(new.into());
        }
        self.loaded.borrow().clone()
    }

    fn handle(&self, message: &[u8]) -> Handling {
        let loaded = self.current();
        let query = Query::parse(message);
        let name = query.as_ref().and_then(Query::name);
        let is_denied = |name| loaded.denied.matching(name).next().is_some();
        if !loaded.state.settings.is_closed && !name.as_ref().is_some_and(is_denied) {
            return Handling::Forward(loaded.state.upstream);
        }
        let Some(query) = query else {
            return Handling::Reply(query::format_error(message));
        };
        Handling::Reply(query.answer(match name {
            None => Answer::NoSuchName,
            // An HTTPS record could make a client hide the name or try QUIC.
            Some(_) if !query.wants_ipv4_address() => Answer::NoData,
            Some(name) => {
                let address = self.address_of(&name, &loaded.state.settings);
                address.map_or(Answer::Failure, Answer::Address)
            }
        }))
    }

    fn address_of(&self, name: &HostName, settings: &ResolverSettings) -> Option<Ipv4Addr> {
        if name.as_str() == settings.alias {
            Some(settings.alias_address)
        } else if name.as_str().rsplit('.').next() == Some("localhost") {
            Some(Ipv4Addr::LOCALHOST)
        } else {
            self.addresses.borrow_mut().assign(name, Instant::now())
        }
    }

    async fn answer_datagrams(self: Rc<Self>, socket: Rc<UdpSocket>) {
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        loop {
            let Ok((length, client)) = socket.recv_from(&mut buffer).await else {
                continue;
            };
            match self.handle(&buffer[..length]) {
                Handling::Reply(None) => {}
                Handling::Reply(Some(reply)) => drop(socket.send_to(&reply, client).await),
                Handling::Forward(upstream) => {
                    let (socket, message) = (socket.clone(), buffer[..length].to_vec());
                    spawn_local(timeout(UPSTREAM_LIMIT, async move {
                        let reply = ask_by_datagram(upstream, &message).await?;
                        socket.send_to(&reply, client).await
                    }));
                }
            }
        }
    }

    async fn answer_stream(self: Rc<Self>, mut client: TcpStream) -> io::Result<()> {
        loop {
            let message = timeout(UPSTREAM_LIMIT, read_message(&mut client)).await??;
            let reply = match self.handle(&message) {
                Handling::Reply(reply) => reply.ok_or(io::ErrorKind::InvalidData)?,
                Handling::Forward(upstream) => {
                    timeout(UPSTREAM_LIMIT, ask_by_stream(upstream, &message)).await??
                }
            };
            write_message(&mut client, &reply).await?;
        }
    }

    async fn carry(self: Rc<Self>, client: TcpStream) -> io::Result<()> {
        let client = ResetOnDrop::new(client);
        let wanted =
            nix::sys::socket::SockaddrIn::from(getsockopt(&*client, sockopt::OriginalDst)?);
        let host = if SYNTHETIC.contains(&wanted.ip()) {
            let name = self
                .addresses
                .borrow_mut()
                .name_at(wanted.ip(), Instant::now());
            Host::Name(name.ok_or(io::ErrorKind::NotFound)?)
        } else {
            Host::Address(wanted.ip())
        };
        let to = Destination {
            host,
            port: wanted.port(),
        };
        let loaded = self.current();
        let settings = &loaded.state.settings;
        let port = settings.proxy_port.ok_or(io::ErrorKind::NotFound)?;
        let mut proxy = TcpStream::connect((settings.alias_address, port)).await?;
        drop(loaded);
        proxy.set_nodelay(true)?;
        proxy
            .write_all(egress::opening_line(&to).as_bytes())
            .await?;
        relay::join(client, ResetOnDrop::new(proxy)).await
    }
}

async fn ask_by_datagram(server: SocketAddr, message: &[u8]) -> io::Result<Vec<u8>> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
    socket.connect(server).await?;
    socket.send(message).await?;
    let mut reply = Vec::with_capacity(MAX_MESSAGE_BYTES);
    socket.recv_buf(&mut reply).await?;
    Ok(reply)
}

async fn ask_by_stream(server: SocketAddr, message: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(server).await?;
    write_message(&mut stream, message).await?;
    read_message(&mut stream).await
}

async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = (message.len() as u16).to_be_bytes();
    stream.write_all(&[&length, message].concat()).await
}
