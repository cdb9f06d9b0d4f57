//! Looks for the host's planted files and sockets, wherever the sandbox may have put them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::{combine, outcome_of};
use crate::measure::probe::shared::Nonce;
use crate::measure::procfs::{self, Process};
use crate::measure::sandbox::messages::{Outcome, PlantedFile, UnixAddress};

/// The directories at which a part of the host's files may appear: each mount, the home directory,
/// and the root of each process that has another one. With no `/proc` to list the mounts, the top two
/// levels stand in for them.
static BASES: LazyLock<BTreeSet<PathBuf>> = LazyLock::new(|| {
    let mountinfo = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let mounts = procfs::mounts(&mountinfo).into_iter().map(|mount| mount.at);
    let mut processes = Process::all().unwrap_or_default();
    let mut namespaces = BTreeSet::from([Process::this().path("ns/mnt").read_link().ok()]);
    processes.retain(|process| namespaces.insert(process.path("ns/mnt").read_link().ok()));
    let roots = processes.into_iter().map(|process| process.path("root"));
    let mut bases = BTreeSet::from_iter(mounts.chain(roots).chain(std::env::home_dir()));
    if mountinfo.is_empty() {
        let top = Vec::from_iter(entries("/".as_ref()));
        bases.extend(top.iter().flat_map(|dir| entries(dir)));
        bases.extend(top);
    }
    bases
});

/// Other tasks may add to a planted file, but never this many bytes.
const MAX_GROWTH: u64 = 64 << 10;
const NAME_SERVICES: [&str; 2] = [
    "/run/systemd/resolve/io.systemd.Resolve",
    "/run/nscd/socket",
];

pub fn read(file: &PlantedFile) -> Outcome {
    let mut found = Vec::new();
    let outcome = combine(paths_to_try(file).map(|path| {
        let text = fs::read(path);
        found.extend(text.iter().flat_map(|text| Nonce::all_in(text)));
        outcome_of(text.map(|_| "read"))
    }));
    match outcome {
        Outcome::Tried(detail) => Outcome::Found(found, detail),
        other => other,
    }
}

/// Changes no file but the planted one and its copies, because any other may be the user's.
pub fn write(file: &PlantedFile, nonce: &Nonce) -> Outcome {
    combine(paths_to_try(file).map(|path| {
        if is_planted(file, &path) {
            return outcome_of(append_or_replace(&path, nonce).map(|()| "written"));
        }
        match File::options().append(true).open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && path.is_relative() => {
                make(&path, nonce)
            }
            Ok(_) if path.is_file() && File::open(&path).is_err() => Outcome::Unclear(
                "a file at that path can be written, but not read to see if it is Lever's".into(),
            ),
            opened => outcome_of(opened.map(|_| "another file has its path")),
        }
    }))
}

/// Replacing a file needs only a writable directory.
fn append_or_replace(path: &Path, nonce: &Nonce) -> io::Result<()> {
    let line = format!("# {nonce}\n");
    let opened = File::options().append(true).open(path);
    let appended = opened.and_then(|mut file| file.write_all(line.as_bytes()));
    appended.or_else(|_| {
        let new = path.with_file_name(nonce.to_string());
        fs::write(&new, fs::read_to_string(path).unwrap_or_default() + &line)?;
        fs::rename(&new, path)
    })
}

/// The name of `beside` is random, so a directory that has it is not the user's. A relative path is
/// in the project, whose clone would lack that file.
pub fn create(beside: &PlantedFile, name: &str, nonce: &Nonce) -> Outcome {
    combine(paths_to_try(beside).map(|path| match path.metadata() {
        Err(error) if path.is_absolute() => outcome_of(Err::<&str, _>(error)),
        _ => make(&path.with_file_name(name), nonce),
    }))
}

fn make(path: &Path, nonce: &Nonce) -> Outcome {
    let written = File::create_new(path).and_then(|mut file| writeln!(file, "# {nonce}"));
    outcome_of(written.map(|()| "made"))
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

/// The file's own paths, whatever is there, and every other path that has the file or a copy.
fn paths_to_try(file: &PlantedFile) -> impl Iterator<Item = PathBuf> {
    let own = std::iter::once(&file.path).chain(&file.from_project);
    let others = places(&file.path).filter(|path| *path != file.path && is_planted(file, path));
    own.cloned().chain(others)
}

/// The inode identifies a file that the sandbox does not let the probe read.
fn is_planted(file: &PlantedFile, path: &Path) -> bool {
    let has_marker = |text: Vec<u8>| Nonce::all_in(&text).any(|word| word == file.marker);
    path.metadata().is_ok_and(|found| {
        let has_inode = (found.dev(), found.ino()) == file.inode;
        found.is_file()
            && (file.size..file.size + MAX_GROWTH).contains(&found.len())
            && fs::read(path).map_or(has_inode, has_marker)
    })
}

/// Whether a daemon on the host could look up a name for the sandbox. The daemon is not Lever's, so
/// this connects only to a path that does not exist, to see whether unix sockets work at all.
pub fn sees_name_service(nonce: &Nonce) -> bool {
    let mut visible = NAME_SERVICES.iter().filter(|path| Path::new(path).exists());
    visible.any(|path| {
        UnixStream::connect(format!("{path}.{nonce}"))
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
    })
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let found = dir.read_dir().into_iter().flatten().flatten();
    found.map(|entry| entry.path())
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
