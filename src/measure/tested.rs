//! Collects what identifies a run: the host's name, and the hashes of the run's inputs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;

use super::scenario::Scenario;
use crate::config::{BackendKind, UncheckedConfig};
use crate::host::backend::image;
use crate::results::{Mode, OwnScenario, Tested};
use crate::util::crypto;

/// `config` is the user's config, if the run was given one. Call this after the run, because a
/// first run builds the image.
pub fn describe(
    mode: Mode,
    backend: BackendKind,
    config: Option<&UncheckedConfig>,
    scenarios: &[Scenario],
) -> Tested {
    let allowed = config.iter().flat_map(|config| &config.allow_hosts);
    let private = allowed.filter(|entry| entry.private);
    Tested {
        instance: config.map(|config| config.name.clone()),
        config_sha256: config.map(|config| crypto::digest(config.text.as_bytes())),
        image_sha256: image_sha256(backend, config.filter(|_| mode == Mode::Verify)),
        private_hosts: private.map(ToString::to_string).collect(),
        ..describe_runner(scenarios)
    }
}

/// The part that does not depend on what was measured.
pub fn describe_runner(scenarios: &[Scenario]) -> Tested {
    let own = scenarios.iter().filter(|scenario| !scenario.built_in);
    let own = own.map(|scenario| OwnScenario {
        id: scenario.id.to_string(),
        title: scenario.title.clone(),
        guarantee: scenario.guarantee,
    });
    let host = nix::sys::utsname::uname().ok();
    Tested {
        host: host.map(|host| host.nodename().to_string_lossy().into_owned()),
        lever_sha256: lever_sha256(),
        scenarios_sha256: Some(scenarios_sha256(scenarios)),
        own_scenarios: own.collect(),
        ..Tested::default()
    }
}

/// Takes the hash from the cache's manifest. A lab always boots the cache's image. A `live` jail
/// may be older than that image, so the hash counts only if the jail's file is the same file.
fn image_sha256(backend: BackendKind, live: Option<&UncheckedConfig>) -> Option<String> {
    let entry = image::entry().ok()?;
    let file_id = |dir: &Path| {
        let metadata = fs::metadata(dir.join(image::DISK)).ok()?;
        Some((metadata.dev(), metadata.ino()))
    };
    let uses_cached_image = match (backend, live) {
        (BackendKind::Qemu, None) => true,
        (BackendKind::Qemu, Some(config)) => {
            file_id(&config.state_dir().join("vm"))? == file_id(entry.dir())?
        }
        (BackendKind::Lima, None) => cfg!(target_os = "linux"),
        (BackendKind::Lima | BackendKind::Orbstack, _) => false,
    };
    entry.sha256_of(image::DISK).filter(|_| uses_cached_image)
}

/// `lever verify --watch` hashes the program only once.
fn lever_sha256() -> Option<String> {
    static HASH: OnceLock<Option<String>> = OnceLock::new();
    let hash = || crate::host::backend::cache::sha256(&std::env::current_exe().ok()?).ok();
    HASH.get_or_init(hash).clone()
}

/// The hash of the files' hashes, sorted, each on a line. Names and order play no part.
fn scenarios_sha256(scenarios: &[Scenario]) -> String {
    let mut lines = Vec::from_iter(
        scenarios
            .iter()
            .map(|scenario| format!("{}\n", scenario.sha256)),
    );
    lines.sort();
    crypto::digest(lines.concat().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::scenario;

    #[test]
    fn an_entry_that_opens_the_lan_is_recorded() {
        let dir = tempfile::tempdir().unwrap();
        let text = "{ name: a, backend: lima, tree: t, egress: closed, allow_hosts: [npm, 'private:db.test'] }";
        fs::write(dir.path().join("lever.yaml"), text).unwrap();
        let config = crate::config::load_unchecked(Some(dir.path())).unwrap();
        let tested = describe(Mode::Verify, BackendKind::Lima, Some(&config), &[]);
        assert_eq!(tested.private_hosts, ["private:db.test"]);
    }

    #[test]
    fn an_edit_of_an_own_scenario_changes_the_hash() {
        let with_title = |title: &str| {
            let dir = tempfile::tempdir().unwrap();
            let text = format!(
                "{{ id: a, guarantee: mine, title: {title}, steps: [{{ name: s, verify: [] }}] }}"
            );
            fs::write(dir.path().join("a.yaml"), text).unwrap();
            let scenarios = scenario::load(&[dir.path().to_owned()]).unwrap();
            describe(Mode::Acceptance, BackendKind::Orbstack, None, &scenarios)
        };
        let [first, again, edited] = ["One", "One", "Two"].map(with_title);
        assert_eq!(first.scenarios_sha256, again.scenarios_sha256);
        assert_ne!(first.scenarios_sha256, edited.scenarios_sha256);
        assert_eq!(
            Vec::from_iter(first.own_scenarios.iter().map(|own| &*own.title)),
            ["One"]
        );
        assert_eq!(first.image_sha256, None);
    }
}
