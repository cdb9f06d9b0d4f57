//! `lever.yaml`, read into valid types.

mod agents;
mod broker;
mod disk;
mod effective;
mod findings;
mod init;
mod instance;
mod keys;
mod model;
mod names;
mod owner;
mod paths;
mod raw;
#[cfg(test)]
mod tests;
mod tools;
mod units;

use std::path::{Path, PathBuf};

use anyhow::Result;

pub use effective::{effective, notes};
pub use init::{default_backend, init};
pub use keys::schema;
pub use model::*;
pub use owner::{give_to_unprivileged_owner, unprivileged_owner};
pub use paths::STATE_DIR;
pub use units::parse_duration;

use crate::exit::BadInput;
use crate::yaml::{self, Source};
use findings::Findings;

pub const FILE_NAME: &str = "lever.yaml";

/// Reads and checks a config: the file at `path`, the one in that directory, or `./lever.yaml`.
pub fn load(path: Option<&Path>) -> Result<Config> {
    Ok(read(path, Checks::TextAndHost).map_err(BadInput::new)?)
}

/// As [`load`], but looks at nothing except the file's text, so that it works after the tree, the key
/// or the prompt has gone or been tampered with. Its paths are unchecked, so no agent or tool may be started from it.
pub fn load_for_teardown(path: Option<&Path>) -> Result<Config> {
    Ok(read(path, Checks::Text).map_err(BadInput::new)?)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Checks {
    Text,
    TextAndHost,
}

fn read(path: Option<&Path>, checks: Checks) -> Result<Config, yaml::Error> {
    let (shown, absolute) = locate(path)?;
    let source = Source::read(&shown)?;
    let (raw, unknown_keys) = source.parse_past_unknown_keys::<raw::Instance>(&keys::explain)?;
    let mut findings = Findings::new(&source, unknown_keys);
    let config = instance::check(&raw, absolute, &mut findings);
    if checks == Checks::TextAndHost {
        instance::check_host(&config, std::env::consts::OS, std::env::consts::ARCH, &mut findings);
        disk::check(&raw, &config, &mut findings);
    }
    findings.finish().map(|()| config)
}

/// The file's path as the user would write it, and the same under its directory's real path.
fn locate(path: Option<&Path>) -> Result<(PathBuf, PathBuf), yaml::Error> {
    let shown = match path {
        Some(dir) if dir.is_dir() => dir.join(FILE_NAME),
        Some(file) => file.to_owned(),
        None => FILE_NAME.into(),
    };
    let refuse = |message: String| yaml::Error::new(&shown.display().to_string(), [(None, message)]);
    if shown.try_exists().is_ok_and(|exists| !exists) {
        let misnamed = shown.with_extension("yml");
        return Err(refuse(if misnamed.exists() {
            format!("there is no such file, but there is {}; rename that, or name it", misnamed.display())
        } else {
            "there is no such file; go to the instance's directory, name its config, or run `lever init`"
                .into()
        }));
    }
    let dir = shown.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let root = dir.canonicalize().map_err(|error| refuse(format!("cannot be read: {error}")))?;
    let absolute = root.join(shown.file_name().unwrap_or_default());
    Ok((shown, absolute))
}
