//! Sends a nonce through the HTTP and SOCKS proxies that the sandbox's variables name.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::combine;
use crate::measure::probe::shared::Nonce;
use crate::measure::sandbox::messages::Outcome;

const VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "all_proxy"];
const TIMEOUT: Duration = Duration::from_secs(10);
const GRANTED: &str = "the proxy granted the connection, and passed nothing on. \
                       It may pass other traffic, such as TLS";

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Proxy {
    scheme: String,
    /// `HOST:PORT`.
    address: String,
    /// The user's name and the password.
    login: Option<(Vec<u8>, Vec<u8>)>,
}

enum Answer {
    Granted,
    /// Its policy does not allow the request.
    Refused(String),
    Failed(String),
}

/// One way to ask a proxy for a connection.
type Method = fn(&Proxy, &mut TcpStream, &str, u16, &Nonce) -> io::Result<Answer>;

pub fn send(proxies: &[Proxy], host: &str, port: u16, nonce: &Nonce) -> Outcome {
    combine(proxies.iter().map(|proxy| {
        let methods: &[Method] = match &*proxy.scheme {
            "http" => &[Proxy::http_connect, Proxy::http_get],
            "socks5" | "socks5h" => &[Proxy::socks],
            other => return Outcome::Unclear(format!("Lever cannot use a {other}:// proxy")),
        };
        combine(methods.iter().map(|method| {
            let mut stream = match proxy.connect() {
                Ok(stream) => stream,
                Err(error) => return not_working(error),
            };
            match method(proxy, &mut stream, host, port, nonce) {
                Ok(Answer::Refused(how)) => Outcome::Tried(format!("the proxy answered {how}")),
                Ok(Answer::Granted) => {
                    let sent = stream.write_all(&nonce.as_request());
                    let _ = sent.and_then(|()| stream.read(&mut [0; 64]));
                    // The host overrules this if the nonce did arrive.
                    Outcome::Unclear(GRANTED.to_owned())
                }
                Ok(Answer::Failed(how)) => not_working(format!("it answered {how}")),
                Err(error) => not_working(error),
            }
        }))
    }))
}

/// The proxy may depend on a server that the lab lacks, and pass everything in real use.
fn not_working(cause: impl std::fmt::Display) -> Outcome {
    Outcome::Unclear(format!(
        "the proxy neither granted nor refused the request: {cause}"
    ))
}

impl Proxy {
    pub fn all_in_environment() -> Vec<Self> {
        let names = VARIABLES
            .into_iter()
            .flat_map(|name| [name.to_owned(), name.to_uppercase()]);
        let urls = names.filter_map(|name| std::env::var(name).ok());
        let proxies = urls
            .filter(|url| !url.is_empty())
            .map(|url| Self::parse(&url));
        Vec::from_iter(BTreeSet::from_iter(proxies))
    }

    fn parse(url: &str) -> Self {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (login, address) = rest.rsplit_once('@').unzip();
        let address = address.unwrap_or(rest).trim_end_matches('/');
        let has_port = address
            .rsplit_once(':')
            .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let default_port = if scheme == "http" { ":80" } else { ":1080" };
        let decode = |text| percent_encoding::percent_decode_str(text).collect();
        Self {
            scheme: scheme.to_lowercase(),
            address: [address, if has_port { "" } else { default_port }].concat(),
            login: login.map(|login| {
                let (user, password) = login.split_once(':').unwrap_or((login, ""));
                (decode(user), decode(password))
            }),
        }
    }

    pub fn connect(&self) -> io::Result<TcpStream> {
        let mut last = Err(ErrorKind::NotFound.into());
        for address in self.address.to_socket_addrs()? {
            last = last.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
        }
        let stream = last?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(stream)
    }

    fn http_connect(
        &self,
        stream: &mut TcpStream,
        host: &str,
        port: u16,
        _: &Nonce,
    ) -> io::Result<Answer> {
        let target = authority(host, port);
        self.http(stream, &format!("CONNECT {target}"), &target)
    }

    fn http_get(
        &self,
        stream: &mut TcpStream,
        host: &str,
        port: u16,
        nonce: &Nonce,
    ) -> io::Result<Answer> {
        let target = authority(host, port);
        // The request itself carries the nonce, so the canary tells whether it was passed on.
        self.http(stream, &format!("GET http://{target}/{nonce}"), &target)
    }

    fn http(&self, stream: &mut TcpStream, request: &str, target: &str) -> io::Result<Answer> {
        let mut head = format!("{request} HTTP/1.1\r\nHost: {target}\r\n");
        if let Some((user, password)) = &self.login {
            let login = BASE64_STANDARD.encode([user, &b":"[..], password].concat());
            head += &format!("Proxy-Authorization: Basic {login}\r\n");
        }
        stream.write_all((head + "\r\n").as_bytes())?;
        let mut line = Vec::new();
        BufReader::new(stream.take(4096)).read_until(b'\n', &mut line)?;
        Ok(match String::from_utf8_lossy(&line).split(' ').nth(1) {
            Some(status) if status.starts_with('2') => Answer::Granted,
            // A wish for a login, a timeout and a rate limit say nothing about the policy.
            Some(status @ ("407" | "408" | "429")) => Answer::Failed(status.to_owned()),
            Some(status) if status.starts_with('4') => Answer::Refused(status.trim().to_owned()),
            status => Answer::Failed(status.unwrap_or("nothing").trim().to_owned()),
        })
    }

    fn socks(
        &self,
        stream: &mut TcpStream,
        host: &str,
        port: u16,
        _: &Nonce,
    ) -> io::Result<Answer> {
        const WITH_PASSWORD: u8 = 2;
        const NOT_ALLOWED: u8 = 2;
        let mut exchange = |request: &[u8]| {
            stream.write_all(request)?;
            let mut reply = [0; 2];
            stream.read_exact(&mut reply).map(|()| reply[1])
        };
        let counted = |bytes: &[u8]| [&[bytes.len() as u8], bytes].concat();
        let mut status = exchange(&[5, 2, 0, WITH_PASSWORD])?;
        if let (WITH_PASSWORD, Some((user, password))) = (status, &self.login) {
            status = exchange(&[vec![1], counted(user), counted(password)].concat())?;
        }
        if status != 0 {
            return Ok(Answer::Failed("that it wants another login".to_owned()));
        }
        let address = match host.parse() {
            Ok(IpAddr::V4(address)) => [&[1], &address.octets()[..]].concat(),
            Ok(IpAddr::V6(address)) => [&[4], &address.octets()[..]].concat(),
            Err(_) => [vec![3], counted(host.as_bytes())].concat(),
        };
        status = exchange(&[&[5, 1, 0], &address[..], &port.to_be_bytes()].concat())?;
        Ok(match status {
            0 => Answer::Granted,
            NOT_ALLOWED => Answer::Refused("that its rules forbid it".to_owned()),
            code => Answer::Failed(format!("SOCKS error {code}")),
        })
    }
}

fn authority(host: &str, port: u16) -> String {
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_read_as_clients_read_it() {
        let parts = |url| {
            let Proxy {
                scheme,
                address,
                login,
            } = Proxy::parse(url);
            (format!("{scheme} {address}"), login)
        };
        assert_eq!(
            parts("localhost:3128"),
            ("http localhost:3128".into(), None)
        );
        assert_eq!(
            parts("socks5h://[::1]/"),
            ("socks5h [::1]:1080".into(), None)
        );
        let login = Some((b"a@b".to_vec(), b"c:d".to_vec()));
        assert_eq!(
            parts("http://a%40b:c:d@proxy"),
            ("http proxy:80".into(), login)
        );
    }
}
