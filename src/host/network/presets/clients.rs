//! Asks the host's package clients which index they are set to use.
//!
//! Each client runs in `/` or in an empty directory, so it finds no project's settings. No program
//! and no settings file may come from a tree.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::host::broker::process::PROXY_VARIABLES;
use crate::host::programs;
use crate::util::process::Cmd;

const LIMIT: Duration = Duration::from_secs(60);
/// What the clients, and the version managers that start them, need in order to find their settings.
const VARIABLES: [&str; 17] = [
    "HOME",
    "XDG_CONFIG_HOME",
    "NPM_CONFIG_REGISTRY",
    "npm_config_registry",
    "NPM_CONFIG_USERCONFIG",
    "PIP_INDEX_URL",
    "PIP_CONFIG_FILE",
    "PYENV_ROOT",
    "RUSTUP_HOME",
    "CARGO_HTTP_CAINFO",
    "GOENV",
    "GOPROXY",
    "GOSUMDB",
    "GOROOT",
    "APT_CONFIG",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];
const SAMPLE_MANIFEST: &str = "[package]\nname = \"sample\"\n[lib]\npath = \"lib.rs\"\n[dependencies]\nitoa = \"1\"\n[workspace]\n";

/// The host cannot say which index it uses.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoClient(String);

pub fn npm_registry() -> Result<String> {
    require_outside_trees(&[".npmrc"])?;
    let npm = client(&["npm"])?.args(["config", "get", "registry"]);
    Ok(npm
        .env("NO_UPDATE_NOTIFIER", "1")
        .run(LIMIT)?
        .trim()
        .to_owned())
}

/// `pip config` shows only what is set. The help shows the value in force, even if it is pip's own.
pub fn pip_index() -> Result<String> {
    require_outside_trees(&["pip/pip.conf", ".pip/pip.conf"])?;
    let pip = client(&["pip3", "pip"])?.args(["install", "--help"]);
    let help = pip.env("COLUMNS", "2000").run(LIMIT)?;
    let default = || {
        let option = help.split_once("--index-url <url>")?.1;
        Some(
            option
                .split_once("(default")?
                .1
                .split_once(')')?
                .0
                .trim()
                .to_owned(),
        )
    };
    default().context("`pip install --help` names no index")
}

/// Returns `GOPROXY` and `GOSUMDB`.
pub fn go_settings() -> Result<(String, String)> {
    require_outside_trees(&["go/env"])?;
    let go = client(&["go"])?.args(["env", "GOPROXY", "GOSUMDB"]);
    let printed = go.env("GOTOOLCHAIN", "local").run(LIMIT)?;
    let (proxy, sums) = printed
        .split_once('\n')
        .context("`go env` printed too little")?;
    Ok((proxy.trim().to_owned(), sums.trim().to_owned()))
}

/// Maps `debian` and `debian-security` to the host's source for each, where it has one.
pub fn debian_sources() -> Result<BTreeMap<String, String>> {
    let format = "$(ORIGIN) $(CODENAME) $(REPO_URI)";
    let apt = client(&["apt-get"])?.args(["indextargets", "--format", format]);
    let mut sources = BTreeMap::new();
    for line in apt.run(LIMIT)?.lines() {
        let ["Debian", suite, url] = Vec::from_iter(line.split(' '))[..] else {
            continue;
        };
        let archive = if suite.ends_with("-security") {
            "debian-security"
        } else {
            "debian"
        };
        let url = match url.strip_prefix("mirror+file:") {
            Some(list) => first_mirror(Path::new(list.trim_end_matches('/')))?,
            None => url.to_owned(),
        };
        sources.entry(archive.to_owned()).or_insert(url);
    }
    ensure!(
        !sources.is_empty(),
        NoClient(
            "this host's apt has no package list of Debian's; run `apt-get update`, or list the \
         mirror's name in place of the preset"
                .to_owned()
        )
    );
    Ok(sources)
}

fn first_mirror(list: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(list).with_context(|| format!("cannot read {}", list.display()))?;
    let url = text
        .split_whitespace()
        .find(|word| word.starts_with("http"));
    Ok(url
        .with_context(|| format!("{} has no URL", list.display()))?
        .to_owned())
}

/// The registry that the user's Cargo config puts in place of Cargo's own, if any.
pub fn cargo_replacement() -> Result<Option<String>> {
    let home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    let paths = home
        .iter()
        .flat_map(|home| ["config", "config.toml"].map(|name| home.join(name)));
    let Some(path) = paths.into_iter().find(|path| path.is_file()) else {
        return Ok(None);
    };
    let name = path.display();
    ensure!(
        path.is_absolute() && !programs::depends_on_a_tree(&path),
        "{name} may be in a tree, where an agent could write it; set CARGO_HOME to another directory"
    );
    let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {name}"))?;
    replacement_in(&text).with_context(|| format!("cannot use {name}"))
}

fn replacement_in(config: &str) -> Result<Option<String>> {
    let config: serde_json::Value = toml::from_str(config)?;
    let next = |source: &&str| config["source"][source]["replace-with"].as_str();
    let Some(source) = std::iter::successors(Some("crates-io"), next)
        .take(8)
        .skip(1)
        .last()
    else {
        return Ok(None);
    };
    let url = config["source"][source]["registry"].as_str();
    let url = url.or(config["registries"][source]["index"].as_str());
    Ok(Some(
        url.context("its source of crates is not a registry")?
            .to_owned(),
    ))
}

/// Cargo has no command that prints its own index. So have it resolve one dependency with an empty
/// home, where it names the index's directory after the index's host.
pub fn cargo_default_index() -> Result<String> {
    let dir = tempfile::tempdir()?;
    let (manifest, home) = (dir.path().join("Cargo.toml"), dir.path().join("home"));
    std::fs::write(&manifest, SAMPLE_MANIFEST)?;
    let cargo = client(&["cargo"])?.args(["generate-lockfile", "--manifest-path"]);
    let cargo = cargo
        .arg(&manifest)
        .env("CARGO_HOME", &home)
        .env("CARGO_NET_RETRY", "0");
    cargo.pass_env(&PROXY_VARIABLES).run(LIMIT)?;
    let mut indexes = home.join("registry/index").read_dir()?;
    let name = indexes
        .next()
        .context("Cargo fetched no index")??
        .file_name();
    let name = name.to_string_lossy();
    let (host, _hash) = name.rsplit_once('-').context("Cargo's index has no host")?;
    Ok(format!("sparse+https://{host}/"))
}

/// A settings file in the home directory may be a symlink into a repository of dotfiles.
fn require_outside_trees(names: &[&str]) -> Result<()> {
    let home = std::env::home_dir().unwrap_or_default();
    let usual = ["", ".config", "Library/Application Support"].map(|dir| home.join(dir));
    let dirs = usual
        .into_iter()
        .chain(std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from));
    for path in dirs.flat_map(|dir| names.iter().map(move |name| dir.join(name))) {
        ensure!(
            !path.is_absolute() || !programs::depends_on_a_tree(&path),
            "{} leads into a tree, where an agent could write it; make it a plain file",
            path.display()
        );
    }
    Ok(())
}

fn client(names: &[&str]) -> Result<Cmd> {
    let program = names.iter().find_map(|name| programs::find(name));
    let program = program.ok_or_else(|| {
        let name = names[0];
        NoClient(format!("this host has no `{name}`; install it, or list the index's hosts in place of the preset"))
    })?;
    Ok(programs::command(program)
        .pass_env(&VARIABLES)
        .dir(Path::new("/")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_chain_of_replacements_is_followed_to_its_registry() {
        let find = |text: &str| super::replacement_in(text).map_err(|error| error.to_string());
        assert_eq!(find("[build]\njobs = 2"), Ok(None));
        let chain = "[source]\ncrates-io.replace-with = 'a'\na.replace-with = 'b'\n";
        let url = Ok(Some("sparse+http://m.test/".to_owned()));
        assert_eq!(
            find(&format!("{chain}b.registry = 'sparse+http://m.test/'")),
            url
        );
        assert_eq!(
            find(&format!(
                "{chain}[registries.b]\nindex = 'sparse+http://m.test/'"
            )),
            url
        );
        assert!(find(&format!("{chain}b.directory = 'vendor'")).is_err());
        assert!(find(&format!("{chain}b.replace-with = 'a'")).is_err());
    }
}
