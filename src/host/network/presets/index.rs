//! Works out one package preset: the index that the host's client uses, and the hosts from which that
//! index serves its files.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hyper::header::LOCATION;
use hyper::{StatusCode, Uri};
use serde_json::Value;

use super::{Found, clients};
use crate::host::backend::image::ready::Indexes;
use crate::host::network::http_client;
use crate::policy::AddressClass;
use crate::policy::guest_tables::SYNTHETIC;
use crate::policy::names::{HTTP_PORT, HTTPS_PORT, Host, HostEntry, NamePattern, Preset};
use crate::protocol::mirrors::Mirrors;
use crate::util::{block_on, progress};

const FETCH_LIMIT: Duration = Duration::from_secs(15);
const MAX_PAGE_BYTES: usize = 8 << 20;
const MAX_REDIRECTS: usize = 3;
const MAX_HOSTS: usize = 8;
/// Small packages, whose pages show where an index keeps its files.
const NPM_SAMPLE: &str = "is-number";
const PIP_SAMPLE: &str = "six";

/// An `http` or `https` URL, without any user and password that it had.
struct Url {
    uri: Uri,
    host: HostEntry,
}

/// `image` has the indexes to use where the host has no client.
pub fn work_out(preset: Preset, image: Option<&Indexes>) -> Result<Found> {
    let mut found = Found {
        hosts: BTreeSet::new(),
        mirrors: Mirrors::default(),
    };
    match preset {
        Preset::Npm => found.npm(&or_image(
            clients::npm_registry(),
            image.map(|own| &own.npm),
        )?)?,
        Preset::Pypi => found.pypi(&or_image(clients::pip_index(), image.map(|own| &own.pip))?)?,
        Preset::Crates => found.crates()?,
        Preset::Go => found.go()?,
        Preset::Debian => found.debian(or_image(
            clients::debian_sources(),
            image.map(|own| &own.debian),
        )?)?,
        _ => bail!("it is a fixed list"),
    }
    let count = found.hosts.len();
    ensure!(count > 0, "the host's client is set to use no index");
    ensure!(
        count <= MAX_HOSTS,
        "its index names {count} hosts; list those that you want"
    );
    Ok(found)
}

fn or_image<T: Clone>(of_host: Result<T>, of_image: Option<&T>) -> Result<T> {
    match (of_host, of_image) {
        (Err(error), Some(default)) if error.is::<clients::NoClient>() => Ok(default.clone()),
        (of_host, _) => of_host,
    }
}

impl Found {
    fn npm(&mut self, registry: &str) -> Result<()> {
        let registry = self.add(registry)?;
        self.set("NPM_CONFIG_REGISTRY", registry.join(""));
        let page = self.fetch(&registry.join(NPM_SAMPLE))?;
        let package: Value = serde_json::from_str(&page).unwrap_or_default();
        let versions = package["versions"].as_object().into_iter().flatten();
        self.add_downloads(
            &registry,
            versions.filter_map(|(_, own)| own["dist"]["tarball"].as_str()),
        )
    }

    fn pypi(&mut self, index: &str) -> Result<()> {
        let index = self.add(index)?;
        self.set("PIP_INDEX_URL", index.join(""));
        self.set("UV_DEFAULT_INDEX", index.join(""));
        if index.uri.scheme_str() == Some("http") {
            self.set(
                "PIP_TRUSTED_HOST",
                index.uri.host().unwrap_or_default().to_owned(),
            );
        }
        let page = self.fetch(&index.join(&format!("{PIP_SAMPLE}/")))?;
        let links = page
            .split("href=\"")
            .skip(1)
            .filter_map(|rest| rest.split(['"', '#']).next());
        let files = links.filter(|link| link.ends_with(".whl") || link.ends_with(".tar.gz"));
        self.add_downloads(&index, files)
    }

    fn crates(&mut self) -> Result<()> {
        let replacement = clients::cargo_replacement()?;
        let written = replacement
            .clone()
            .map_or_else(clients::cargo_default_index, Ok)?;
        let url = written.strip_prefix("sparse+");
        let index = self.add(url.context("its index is a git repository; list its hosts")?)?;
        self.mirrors.cargo_registry = replacement.map(|_| format!("sparse+{}", index.join("")));
        let page = self.fetch(&index.join("config.json"))?;
        let config: Value = serde_json::from_str(&page).unwrap_or_default();
        // The URL may end in markers such as `{crate}`.
        let download = config["dl"].as_str().and_then(|url| url.split('{').next());
        self.add_downloads(&index, download.into_iter())
    }

    fn go(&mut self) -> Result<()> {
        let (proxies, sums) = clients::go_settings()?;
        let proxies = proxies.split([',', '|']).filter(|own| own.contains("://"));
        let proxies = Result::<Vec<_>>::from_iter(proxies.map(|own| Ok(self.add(own)?.join(""))))?;
        self.set("GOPROXY", proxies.join(","));
        // The setting is `off`, or a name with an optional key, and then an optional URL.
        let sums = match Vec::from_iter(sums.split_whitespace())[..] {
            [] | ["off"] => "off".to_owned(),
            [database, url] => format!("{database} {}", self.add(url)?.join("")),
            [database, ..] => {
                self.add(&format!(
                    "https://{}",
                    database.split('+').next().unwrap_or(database)
                ))?;
                database.to_owned()
            }
        };
        self.set("GOSUMDB", sums);
        Ok(())
    }

    fn debian(&mut self, sources: BTreeMap<String, String>) -> Result<()> {
        for (archive, url) in sources {
            let url = self.add(&url)?.join("");
            self.mirrors.debian.insert(archive, url);
        }
        Ok(())
    }

    fn set(&mut self, variable: &str, value: String) {
        self.mirrors.variables.insert(variable.to_owned(), value);
    }

    fn add(&mut self, written: &str) -> Result<Url> {
        let url = Url::parse(written)?;
        self.hosts.insert(url.host.clone());
        Ok(url)
    }

    /// A relative link stays on the index's own host.
    fn add_downloads<'a>(
        &mut self,
        index: &Url,
        links: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let links = Vec::from_iter(links);
        if links.is_empty() {
            // A redirect may have led to a login page, whose host is no part of the index.
            let host = &index.host;
            self.hosts.retain(|own| own == host);
            progress::warn(format_args!(
                "the index at {host} did not say where its files are, so no other host is allowed \
                 for it; `lever egress log` will name any that is missing"
            ));
        }
        let mut absolute = links.into_iter().filter(|link| link.contains("://"));
        absolute.try_for_each(|link| self.add(link).map(drop))
    }

    /// Returns an empty page if the index answers that it wants a login, or lacks the page.
    fn fetch(&mut self, url: &str) -> Result<String> {
        let mut url = Url::parse(url)?;
        for _ in 0..=MAX_REDIRECTS {
            let get = http_client::get(&url.uri, MAX_PAGE_BYTES);
            let response = block_on(async { tokio::time::timeout(FETCH_LIMIT, get).await? });
            let response = response.with_context(|| format!("cannot reach {}", url.host))?;
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|own| own.to_str().ok());
            url = match (response.status(), location) {
                (StatusCode::OK, _) => return Ok(String::from_utf8_lossy(response.body()).into()),
                (status, Some(path)) if status.is_redirection() && path.starts_with('/') => {
                    Url::parse(&format!("{}{path}", url.origin()))?
                }
                (status, Some(other)) if status.is_redirection() => self.add(other)?,
                (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND, _) => {
                    return Ok(String::new());
                }
                (status, _) => bail!("{} answered {status}", url.host),
            };
        }
        bail!("{} redirects too often", url.host)
    }
}

impl Url {
    /// No error quotes the URL, because it may hold a password.
    fn parse(written: &str) -> Result<Self> {
        let not_a_url = "its index is not at an http or https URL";
        let uri: Uri = written.parse().ok().context(not_a_url)?;
        let (Some(scheme @ ("http" | "https")), Some(host)) = (uri.scheme_str(), uri.host()) else {
            bail!(not_a_url);
        };
        let usual_port = if scheme == "https" {
            HTTPS_PORT
        } else {
            HTTP_PORT
        };
        let port = uri
            .port_u16()
            .filter(|&port| port != 0)
            .unwrap_or(usual_port);
        let entry = match host.parse().map_err(anyhow::Error::msg)? {
            Host::Name(name) if name.as_str().rsplit('.').next() != Some("localhost") => {
                HostEntry::Names(NamePattern::Exact(name), Some(port))
            }
            Host::Address(address)
                if !address.is_loopback()
                    && !SYNTHETIC.contains(&address)
                    && AddressClass::of(address.into(), &[]) != AddressClass::Forbidden =>
            {
                HostEntry::Address(address, port)
            }
            _ => bail!("its index is at {host}, which a jail cannot reach under that name"),
        };
        let port = if port == usual_port {
            String::new()
        } else {
            format!(":{port}")
        };
        Ok(Self {
            uri: format!("{scheme}://{host}{port}{}", uri.path()).parse()?,
            host: entry,
        })
    }

    fn origin(&self) -> String {
        let whole = self.uri.to_string();
        whole[..whole.len() - self.uri.path().len()].to_owned()
    }

    fn join(&self, path: &str) -> String {
        format!("{}/{path}", self.uri.to_string().trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::Url;

    #[test]
    fn a_url_loses_its_password_and_cannot_lead_to_the_jail_itself() {
        let url = Url::parse("https://me:hunter2@Mirror.test:8443/simple?token=hunter2").unwrap();
        assert_eq!(url.host.to_string(), "mirror.test:8443");
        assert_eq!(url.join("six/"), "https://Mirror.test:8443/simple/six/");
        assert_eq!(url.origin(), "https://Mirror.test:8443");
        for host in [
            "localhost:4873",
            "127.0.0.1",
            "169.254.169.254",
            "[::1]",
            "*.test",
            "0x7f.1",
        ] {
            let error = Url::parse(&format!("http://me:hunter2@{host}/"))
                .err()
                .unwrap();
            assert!(!format!("{error:#}").contains("hunter2"), "{host}");
        }
    }
}
