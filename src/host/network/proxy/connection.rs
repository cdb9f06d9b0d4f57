//! One connection from the guest: its opening line, the check for its port, and the copying.

use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::client_hello::{ACCESS_DENIED, HelloReader, Progress};
use super::dial::{self, Upstream};
use super::{Proxy, Refusal, http};
use crate::policy::names::{Destination, EgressRule, HTTP_PORT, HTTPS_PORT, Host, HostName};
use crate::protocol::egress::{MAX_LINE_BYTES, parse_opening_line};
use crate::util::relay::{self, ResetOnDrop};
use crate::util::text;

/// The time that the guest has for the opening line, and again for a TLS hello.
pub const FIRST_BYTES_LIMIT: Duration = Duration::from_secs(30);
/// How long a refused client may go on sending, so that a reset does not overtake the alert.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);

pub async fn serve(proxy: &Proxy, id: u64, client: TcpStream) -> io::Result<()> {
    let mut client = ResetOnDrop::new(client);
    let mut early = Vec::with_capacity(4096);
    let line = timeout(FIRST_BYTES_LIMIT, read_line(&mut client, &mut early)).await??;
    let Some(to) = parse_opening_line(&line) else {
        let shown = text::clip(&String::from_utf8_lossy(&line), 80);
        proxy.count(&shown, 0, EgressRule::BadName, None);
        return Ok(());
    };
    // An address has no name that the first bytes could be compared with.
    let name = match &to.host {
        Host::Name(name) => Some(name),
        Host::Address(_) => None,
    };
    if let Some(name) = name.filter(|_| to.port == HTTP_PORT) {
        return http::serve(proxy, id, &to, name, client, early).await;
    }
    let tls_name = name.filter(|_| to.port == HTTPS_PORT);
    let open = async {
        proxy.admit(id, &to)?;
        if let Some(name) = tls_name {
            let checked = timeout(FIRST_BYTES_LIMIT, check_sni(&mut client, &mut early, name));
            checked.await.map_err(|_| EgressRule::NoSni)??;
        }
        dial::stream(proxy, id, &to).await
    };
    match open.await {
        Ok(upstream) => carry(proxy, &to, client, early, upstream).await,
        Err(refusal) => {
            let sends_alert = tls_name.is_some() && refusal.rule.is_denial();
            proxy.record(&to, refusal);
            if sends_alert {
                send_alert(client).await?;
            }
            Ok(())
        }
    }
}

/// Returns the line without its line feed, and leaves what follows it in `early`. A line that is too
/// long is returned as far as it was read.
async fn read_line(client: &mut TcpStream, early: &mut Vec<u8>) -> io::Result<Vec<u8>> {
    loop {
        if let Some(end) = early.iter().position(|&byte| byte == b'\n') {
            let mut line = Vec::from_iter(early.drain(..=end));
            line.pop();
            return Ok(line);
        }
        if early.len() > MAX_LINE_BYTES {
            return Ok(std::mem::take(early));
        }
        if client.read_buf(early).await? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
}

/// Reads the whole hello into `early`, so that the server gets none of it before the check.
async fn check_sni(
    client: &mut TcpStream,
    early: &mut Vec<u8>,
    name: &HostName,
) -> Result<(), Refusal> {
    let (mut reader, mut seen) = (HelloReader::default(), 0);
    loop {
        match reader.read(&early[seen..]) {
            Progress::Names(named) if named == *name => return Ok(()),
            Progress::Names(other) => return Err(Refusal::because(EgressRule::OtherSni, other)),
            Progress::NoName => return Err(EgressRule::NoSni.into()),
            Progress::NeedsMore => seen = early.len(),
        }
        if !matches!(client.read_buf(early).await, Ok(1..)) {
            return Err(EgressRule::NoSni.into());
        }
    }
}

async fn carry(
    proxy: &Proxy,
    to: &Destination,
    mut client: ResetOnDrop,
    early: Vec<u8>,
    upstream: Upstream,
) -> io::Result<()> {
    proxy.record_allowed(to);
    match upstream {
        Upstream::Direct(mut server) => {
            server.write_all(&{ early }).await?;
            relay::join(client, server).await
        }
        Upstream::Tunnel(mut tunnel) => {
            tunnel.write_all(&{ early }).await?;
            relay::copy(&mut *client, &mut tunnel).await?;
            client.end_in_order();
            Ok(())
        }
    }
}

async fn send_alert(mut client: ResetOnDrop) -> io::Result<()> {
    client.write_all(&ACCESS_DENIED).await?;
    client.shutdown().await?;
    client.end_in_order();
    let mut sink = tokio::io::sink();
    timeout(DRAIN_LIMIT, tokio::io::copy(&mut *client, &mut sink)).await??;
    Ok(())
}
