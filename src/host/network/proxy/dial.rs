//! Resolves an allowed name on the host, and connects to an address that the rules allow.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::client::conn::http1::SendRequest;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Proxy, Refusal};
use crate::host::network::http_client::{self, HttpProxy};
use crate::host::network::macos_privacy;
use crate::policy::names::{Destination, EgressRule, Host, HostName};
use crate::protocol::http::Body;
use crate::util::relay::ResetOnDrop;

/// Each lookup takes a thread.
const MAX_LOOKUPS: usize = 32;
const LOOKUP_LIMIT: Duration = Duration::from_secs(15);
const DIAL_LIMIT: Duration = Duration::from_secs(30);
/// The limit for an address that has another to fall back on.
const FALLBACK_DELAY: Duration = Duration::from_secs(3);
const MAX_ADDRESSES: usize = 8;
const ANSWER_KEPT: Duration = Duration::from_secs(5);
const MAX_ANSWERS: usize = 1024;

/// The latest answers of the host's resolver. The rules judge an answer each time that it is used.
pub struct Answers {
    latest: RefCell<HashMap<HostName, (Vec<IpAddr>, Instant)>>,
    /// A lookup cannot be cancelled, so it keeps its permit until its thread is free.
    free_threads: Arc<Semaphore>,
}

pub enum Upstream {
    Direct(ResetOnDrop),
    /// Through the host's `HTTPS_PROXY`.
    Tunnel(TokioIo<Upgraded>),
}

pub struct HttpUpstream {
    pub sender: SendRequest<Body>,
    /// The host's `HTTP_PROXY`, if the requests go there.
    pub through: Option<HttpProxy>,
}

impl Default for Answers {
    fn default() -> Self {
        Self {
            latest: RefCell::default(),
            free_threads: Semaphore::new(MAX_LOOKUPS).into(),
        }
    }
}

impl Answers {
    pub fn forget(&self) {
        self.latest.borrow_mut().clear();
    }

    /// The list is empty if the resolver says that it has no address. It is an error if the resolver
    /// has not said anything in time.
    async fn of(&self, host: &Host) -> Result<Vec<IpAddr>, Refusal> {
        let name = match host {
            Host::Address(address) => return Ok(vec![(*address).into()]),
            Host::Name(name) => name,
        };
        if let Some((addresses, at)) = self.latest.borrow().get(name)
            && at.elapsed() < ANSWER_KEPT
        {
            return Ok(addresses.clone());
        }
        let found = timeout(LOOKUP_LIMIT, self.look_up(name.clone())).await;
        let found = found.unwrap_or_else(|late| Err(late.into()));
        let addresses = found.map_err(|error| Refusal::because(EgressRule::Unresolved, error))?;
        if self.latest.borrow().len() >= MAX_ANSWERS {
            self.forget();
        }
        let answer = (addresses.clone(), Instant::now());
        self.latest.borrow_mut().insert(name.clone(), answer);
        Ok(addresses)
    }

    async fn look_up(&self, name: HostName) -> anyhow::Result<Vec<IpAddr>> {
        let permit = self.free_threads.clone().acquire_owned().await?;
        let look_up = move || {
            let found = (name.as_str(), 0).to_socket_addrs().into_iter().flatten();
            drop(permit);
            found.map(|own| own.ip()).take(MAX_ADDRESSES).collect()
        };
        Ok(tokio::task::spawn_blocking(look_up).await?)
    }
}

pub async fn stream(proxy: &Proxy, id: u64, to: &Destination) -> Result<Upstream, Refusal> {
    let Some(through) = host_proxy(proxy, id, to, "https").await? else {
        return Ok(Upstream::Direct(ResetOnDrop::new(
            direct(proxy, id, to).await?,
        )));
    };
    let target = to.to_string();
    let tunnel = within_limit(Box::pin(through.tunnel(&target))).await;
    tunnel.map(Upstream::Tunnel)
}

pub async fn http(proxy: &Proxy, id: u64, to: &Destination) -> Result<HttpUpstream, Refusal> {
    let through = host_proxy(proxy, id, to, "http").await?;
    let sender = match &through {
        Some(through) => within_limit(Box::pin(through.connect())).await?,
        None => within_limit(http_client::handshake(direct(proxy, id, to).await?)).await?,
    };
    Ok(HttpUpstream { sender, through })
}

/// The proxy that the host's variables name for `to`, if any. That proxy resolves the name again, so
/// every address that the host itself finds must be allowed. Many hosts behind a proxy find none.
async fn host_proxy(
    proxy: &Proxy,
    id: u64,
    to: &Destination,
    scheme: &str,
) -> Result<Option<HttpProxy>, Refusal> {
    if proxy.settings.borrow().variables.is_empty() {
        return Ok(None);
    }
    let unreachable = |error| Refusal::because(EgressRule::Unreachable, error);
    let variable = |name: &str| proxy.settings.borrow().variables.get(name).cloned();
    let url = format!("{scheme}://{to}")
        .parse()
        .map_err(anyhow::Error::new);
    let chosen = url.and_then(|url| HttpProxy::choose(&url, variable));
    let Some(chosen) = chosen.map_err(unreachable)? else {
        return Ok(None);
    };
    for address in proxy.answers.of(&to.host).await? {
        proxy.admit_address(id, to, address)?;
    }
    Ok(Some(chosen))
}

async fn direct(proxy: &Proxy, id: u64, to: &Destination) -> Result<TcpStream, Refusal> {
    let addresses = proxy.answers.of(&to.host).await?;
    let (mut refusal, mut failure) = (None, None);
    for (index, &address) in addresses.iter().enumerate() {
        if let Err(why) = proxy.admit_address(id, to, address) {
            refusal.get_or_insert(why);
            continue;
        }
        let is_last = index + 1 == addresses.len();
        let limit = if is_last { DIAL_LIMIT } else { FALLBACK_DELAY };
        let connected = timeout(limit, TcpStream::connect((address, to.port))).await;
        match connected.unwrap_or_else(|late| Err(late.into())) {
            Ok(server) => {
                let _ = server.set_nodelay(true);
                return Ok(server);
            }
            Err(error) => {
                let error = macos_privacy::explain(error);
                failure = Some(Refusal::because(EgressRule::Unreachable, error));
            }
        }
    }
    Err(failure.or(refusal).unwrap_or(EgressRule::Unresolved.into()))
}

async fn within_limit<T>(connect: impl Future<Output = anyhow::Result<T>>) -> Result<T, Refusal> {
    let connected = timeout(DIAL_LIMIT, connect).await;
    let connected = connected.unwrap_or_else(|late| Err(late.into()));
    connected.map_err(|error| Refusal::because(EgressRule::Unreachable, error))
}
