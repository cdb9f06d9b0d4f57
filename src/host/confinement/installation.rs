//! Finds the files that QEMU needs in order to run: programs, libraries, modules and firmware.
//!
//! QEMU may be installed under any prefix, and may be started by a wrapper script. So this module
//! asks it where its firmware is, and asks the dynamic loader what that run loaded.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::host::programs;
use crate::util::process::STALL_LIMIT;

const SYSTEM_PREFIXES: [&str; 3] = ["/", "/usr", "/usr/local"];
/// A system prefix is not given whole, because projects are kept in places such as `/usr/src`.
const IN_SYSTEM_PREFIX: [&str; 6] = ["bin", "sbin", "lib", "lib64", "libexec", "share"];
const SYSTEM_PATHS: [&str; 6] = [
    "/nix/store",
    "/gnu/store",
    "/etc/ld.so.cache",
    "/etc/ld.so.preload",
    "/etc/ld-musl-x86_64.path",
    "/etc/ld-musl-aarch64.path",
];
/// Any other prefix may be the home directory or `~/.local`, so only QEMU's own parts are given.
const IN_OWN_PREFIX: [&str; 6] = [
    "bin/qemu-system-x86_64",
    "bin/qemu-system-aarch64",
    "lib/qemu",
    "lib64/qemu",
    "lib/x86_64-linux-gnu/qemu",
    "lib/aarch64-linux-gnu/qemu",
];

/// The files and directories that the QEMU at `program` may read and run. Some may not exist.
pub fn paths(program: &Path) -> Result<Vec<PathBuf>> {
    let listing = programs::command(program)
        .args(["-L", "help"])
        .env("LD_DEBUG", "libs")
        .dir(Path::new("/"))
        .output(STALL_LIMIT)?;
    let mut paths = BTreeSet::from(SYSTEM_PATHS.map(PathBuf::from));
    for prefix in SYSTEM_PREFIXES {
        paths.extend(IN_SYSTEM_PREFIX.map(|name| Path::new(prefix).join(name)));
    }
    paths.insert(program.to_owned());
    paths.extend(listing.stdout.lines().flat_map(from_firmware_line));
    paths.extend(listing.stderr.lines().filter_map(from_loader_line));
    Ok(Vec::from_iter(paths))
}

/// QEMU prints each directory that it searches for firmware, such as `PREFIX/share/qemu`. A wrapper
/// may print other paths, so a directory counts only if it is named for firmware.
fn from_firmware_line(line: &str) -> Vec<PathBuf> {
    let dir = Path::new(line);
    let is_firmware = |name: &str| {
        ["qemu", "bios", "firmware"]
            .iter()
            .any(|x| name.contains(x))
    };
    let name = dir.file_name().and_then(|name| name.to_str());
    if !dir.is_absolute() || !name.is_some_and(is_firmware) {
        return Vec::new();
    }
    let mut paths = vec![dir.to_owned()];
    if let Some(prefix) = dir.ancestors().nth(2) {
        paths.extend(IN_OWN_PREFIX.map(|name| prefix.join(name)));
    }
    paths
}

/// glibc's loader names each library and program that it starts. A directory of libraries is given
/// whole, because some libraries are loaded only when they are first used.
fn from_loader_line(line: &str) -> Option<PathBuf> {
    let path = match line.split_once(":\t")?.1.split_once(": ")? {
        ("initialize program", name) if !name.contains('/') => return programs::find(name),
        ("initialize program" | "calling init", path) => Path::new(path),
        _ => return None,
    };
    if !path.is_absolute() || path.is_dir() {
        return None;
    }
    let dir = path.parent()?;
    let is_for_libraries = dir.ends_with("lib") || dir.ends_with("lib64");
    Some(if is_for_libraries { dir } else { path }.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_in_the_home_directory_gives_only_qemus_parts() {
        let paths = from_firmware_line("/home/u/.local/share/qemu");
        assert!(paths.contains(&"/home/u/.local/share/qemu".into()));
        assert!(paths.contains(&"/home/u/.local/lib/qemu".into()));
        let is_qemus = |path: &PathBuf| path.to_string_lossy().contains("qemu");
        assert!(paths.iter().all(is_qemus), "{paths:?}");
        for line in ["/home/u", "/", "starting qemu"] {
            assert_eq!(from_firmware_line(line), [] as [PathBuf; 0], "{line}");
        }
    }

    #[test]
    fn a_library_gives_its_directory_only_if_that_is_for_libraries() {
        for (line, expected) in [
            ("calling init: /opt/conda/lib/libz.so.1", "/opt/conda/lib"),
            ("calling init: /home/u/preload.so", "/home/u/preload.so"),
            ("initialize program: /opt/q/qemu", "/opt/q/qemu"),
        ] {
            let found = from_loader_line(&format!("     71:\t{line}"));
            assert_eq!(found, Some(expected.into()));
        }
        assert_eq!(from_loader_line("     71:\tcalling init: /"), None);
        assert_eq!(from_loader_line("     71:\tcalling fini: /a/b.so"), None);
    }
}
