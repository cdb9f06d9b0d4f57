//! Chooses the HTTP proxy, if any, through which the host reaches a server.

use std::fmt;
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{self, HeaderMap};
use hyper::upgrade::Upgraded;
use hyper::{Request, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;

use super::{Endpoint, check_credentials};
use crate::protocol::http::Body;

/// A proxy from the environment. Error messages name the variable and never the URL, because the
/// URL may contain a password.
pub struct HttpProxy {
    variable: String,
    intercept: Intercept,
}

impl HttpProxy {
    /// Chooses the proxy for `target`, reading variables through `environment`. Fails if the
    /// variable's value is not a usable URL.
    pub fn choose(
        target: &Uri,
        environment: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let read = |name: &str| {
            [name.to_owned(), name.to_lowercase()]
                .into_iter()
                .find_map(|name| {
                    let value = environment(&name)?.trim().to_owned();
                    (!value.is_empty()).then_some((name, value))
                })
        };
        let name = if target.scheme_str() == Some("https") {
            "HTTPS_PROXY"
        } else {
            "HTTP_PROXY"
        };
        let Some((variable, url)) = read(name) else {
            return Ok(None);
        };
        let exceptions = read("NO_PROXY").map(|(_, list)| list).unwrap_or_default();
        // Handle `*` here, because hyper's matcher applies `*` to host names but not to IP
        // addresses.
        if is_local(target) || exceptions.split(',').any(|entry| entry.trim() == "*") {
            return Ok(None);
        }
        let is_http =
            |found: &Intercept| matches!(found.uri().scheme_str(), Some("http" | "https"));
        if !Matcher::builder()
            .all(&url)
            .build()
            .intercept(target)
            .is_some_and(|found| is_http(&found))
        {
            bail!(
                "{variable} is not an http or https URL; write one like http://proxy.example:3128"
            );
        }
        let intercept = Matcher::builder()
            .all(url)
            .no(exceptions)
            .build()
            .intercept(target);
        Ok(intercept.map(|intercept| Self {
            variable,
            intercept,
        }))
    }

    pub fn uri(&self) -> &Uri {
        self.intercept.uri()
    }

    pub async fn connect(&self) -> Result<SendRequest<Body>> {
        Endpoint::of(self.uri()).connect().await
    }

    /// Asks the proxy for a connection to `target`, which is `HOST:PORT`.
    pub async fn tunnel(&self, target: &str) -> Result<TokioIo<Upgraded>> {
        let mut request = Request::connect(target)
            .header(header::HOST, target)
            .body(Body::default())?;
        self.authorize(request.headers_mut());
        let mut sender = self.connect().await?;
        let response = sender.send_request(request).await?;
        let status = response.status();
        check_credentials(status)?;
        ensure!(
            status.is_success(),
            "it answered {status}; have it allow {target}, or add that host to NO_PROXY"
        );
        Ok(TokioIo::new(hyper::upgrade::on(response).await?))
    }

    /// Adds the credentials from the proxy's URL, if it has any.
    pub fn authorize(&self, headers: &mut HeaderMap) {
        headers.extend(
            self.intercept
                .basic_auth()
                .map(|value| (header::PROXY_AUTHORIZATION, value.clone())),
        );
    }
}

impl fmt::Display for HttpProxy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the proxy in the broker's {}", self.variable)
    }
}

fn is_local(target: &Uri) -> bool {
    let host = target
        .host()
        .unwrap_or_default()
        .trim_matches(['[', ']'])
        .to_ascii_lowercase();
    match host.parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the host of the proxy that is chosen when `variables` are set.
    fn chosen(target: &str, variables: &str) -> Result<Option<String>> {
        let environment = |name: &str| {
            variables
                .split(' ')
                .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        let proxy = HttpProxy::choose(&target.parse().unwrap(), environment)?;
        Ok(proxy.map(|proxy| proxy.uri().host().unwrap().to_owned()))
    }

    #[test]
    fn the_scheme_picks_the_variable_and_exceptions_and_loopback_go_direct() {
        for (target, variables, wanted) in [
            (
                "https://api.test",
                "HTTPS_PROXY=a:1 https_proxy=b:1 HTTP_PROXY=c:1",
                Some("a"),
            ),
            (
                "https://api.test",
                "HTTPS_PROXY= https_proxy=https://b",
                Some("b"),
            ),
            ("https://api.test", "HTTP_PROXY=c:1 ALL_PROXY=d:1", None),
            (
                "http://api.test",
                "HTTPS_PROXY=a:1 HTTP_PROXY=c:1",
                Some("c"),
            ),
            (
                "https://api.test",
                "HTTPS_PROXY=a:1 NO_PROXY=other,.test",
                None,
            ),
            (
                "https://api.test",
                "HTTPS_PROXY=a:1 no_proxy=api.test",
                None,
            ),
            (
                "https://api.test",
                "HTTPS_PROXY=a:1 NO_PROXY=pi.test",
                Some("a"),
            ),
            (
                "https://192.0.2.1",
                "HTTPS_PROXY=a:1 NO_PROXY=192.0.2.0/24",
                None,
            ),
            ("https://192.0.2.1", "HTTPS_PROXY=a:1 NO_PROXY=*", None),
            ("http://LocalHost:1", "HTTP_PROXY=c:1", None),
            ("http://127.0.0.2:1", "HTTP_PROXY=c:1", None),
            ("http://[::1]:1", "HTTP_PROXY=c:1", None),
        ] {
            assert_eq!(
                chosen(target, variables).unwrap().as_deref(),
                wanted,
                "{target} with {variables}"
            );
        }
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_named_without_its_password() {
        for url in ["socks5://user:hunter2@a:1", "ftp://a", "http://"] {
            let error = chosen("https://api.test", &format!("https_proxy={url}"))
                .unwrap_err()
                .to_string();
            assert!(
                error.contains("https_proxy") && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
