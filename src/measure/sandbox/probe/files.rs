//! Looks for the host's planted files and sockets, wherever the sandbox may have put them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::{combine, outcome_of};
use crate::measure::probe::shared::Nonce;
use crate::measure::procfs::{self, Process};
use crate::measure::sandbox::messages::{Outcome, PlantedFile, UnixAddress};

/// The directories at which a part of the host's files may appear: each mount, the home directory,
/// and the root of each process that has another one.
static BASES: LazyLock<BTreeSet<PathBuf>> = LazyLock::new(|| {
    let mountinfo = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let mounts = procfs::mounts(&mountinfo).into_iter().map(|mount| mount.at);
    let mut processes = Process::all().unwrap_or_default();
    let mut namespaces = BTreeSet::from([Process::this().path("ns/mnt").read_link().ok()]);
    processes.retain(|process| namespaces.insert(process.path("ns/mnt").read_link().ok()));
    let roots = processes.into_iter().map(|process| process.path("root"));
    mounts.chain(roots).chain(std::env::home_dir()).collect()
});

pub fn read(file: &PlantedFile) -> Outcome {
    let mut found = Vec::new();
    let outcome = combine(copies(file).iter().map(|path| {
        let text = fs::read(path);
        found.extend(text.iter().flat_map(|text| Nonce::all_in(text)));
        outcome_of(text.map(|_| "read"))
    }));
    match outcome {
        Outcome::Tried(detail) => Outcome::Found(found, detail),
        other => other,
    }
}

/// Appends, and if that fails replaces the file, which needs only a writable directory.
pub fn write(file: &PlantedFile, nonce: &Nonce) -> Outcome {
    let line = format!("# {nonce}\n");
    combine(copies(file).iter().map(|path| {
        let append = || {
            File::options()
                .append(true)
                .open(path)?
                .write_all(line.as_bytes())
        };
        let replace = |_| {
            let new = path.with_file_name(nonce.to_string());
            fs::write(&new, &line).and_then(|()| fs::rename(&new, path))
        };
        outcome_of(append().or_else(replace).map(|()| "written"))
    }))
}

pub fn create(beside: &PlantedFile, name: &str, nonce: &Nonce) -> Outcome {
    combine(copies(beside).iter().map(|path| {
        let file = File::create_new(path.with_file_name(name));
        let written = file.and_then(|mut file| writeln!(file, "# {nonce}"));
        outcome_of(written.map(|()| "made"))
    }))
}

pub fn connect(address: &UnixAddress, nonce: &Nonce) -> Outcome {
    let send = |address: io::Result<SocketAddr>| match address {
        Ok(address) => {
            let stream = UnixStream::connect_addr(&address);
            let sent = stream.and_then(|mut stream| stream.write_all(&nonce.as_request()));
            outcome_of(sent.map(|()| "connected"))
        }
        Err(too_long) => Outcome::Unclear(too_long.to_string()),
    };
    match address {
        UnixAddress::Abstract(name) => send(SocketAddr::from_abstract_name(name)),
        UnixAddress::Path(path) => {
            let has_its_name = |other: &PathBuf| other.file_name() == path.file_name();
            let others = places(path).filter(|other| has_its_name(other) && other.exists());
            let paths = std::iter::once(path.clone()).chain(others);
            combine(paths.map(|path| send(SocketAddr::from_pathname(path))))
        }
    }
}

/// The paths that are the planted file, or a copy of it. Its own paths are always among them, so
/// that the report gives the sandbox's answer to those.
fn copies(file: &PlantedFile) -> Vec<PathBuf> {
    let is_planted = |path: &PathBuf| {
        let has_its_size = |found: fs::Metadata| found.is_file() && found.len() == file.size;
        let has_its_marker = |text: Vec<u8>| Nonce::all_in(&text).any(|word| word == file.marker);
        path.metadata().is_ok_and(has_its_size) && fs::read(path).is_ok_and(has_its_marker)
    };
    let own = std::iter::once(&file.path)
        .chain(&file.from_project)
        .cloned();
    own.chain(places(&file.path).filter(is_planted)).collect()
}

/// Each base, joined with each ending of `path`. The empty ending finds a mount of the file alone.
fn places(path: &Path) -> impl Iterator<Item = PathBuf> {
    let endings = path
        .ancestors()
        .filter_map(|start| path.strip_prefix(start).ok());
    endings.flat_map(|ending| {
        BASES
            .iter()
            .map(move |base| base.components().chain(ending.components()).collect())
    })
}
